"""Handles vLLM's routes that load and unload a LoRA adapter while the model runs. They are for operators only."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, NamedTuple

from pydantic import StringConstraints
from starlette.requests import Request
from starlette.types import Send

from common_engine.protocol import node_pb2 as pb
from common_engine.support.errors import RequestError, brief
from router.api.interface import Body
from router.cluster.remote_node import RemoteNode
from router.cluster.runtime_adapters import with_lora_service
from router.http.handler import Handler
from router.models.context import ServedModelContext
from router.placement.node_view import POLL_SECONDS
from router.services import Services

log = logging.getLogger("baton.router")

_MAX_BODY_BYTES = 16 << 10
# The other routers learn of a change when they next poll the nodes, which an idle one does at every second interval.
_OTHER_ROUTERS_SECONDS = 4 * POLL_SECONDS


class UnloadAdapterBody(Body):
    """`model` names the base model, and may be left out if only one could be meant."""

    lora_name: Annotated[str, StringConstraints(pattern=r"^[!-~]{1,200}$")]


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: Annotated[str, StringConstraints(min_length=1, max_length=4096)]
    load_inplace: bool = False


class AdapterRoute(NamedTuple):
    method: str
    path: str
    respond: Callable[["AdapterHandler"], Awaitable[None]]
    body_type: type[Body]


class AdapterHandler(Handler):
    def __init__(self, services: Services, route: AdapterRoute, request: Request, send: Send) -> None:
        super().__init__(services, request, send)
        self._route = route

    @property
    def _max_body_bytes(self) -> int:
        return _MAX_BODY_BYTES

    def _check_admission(self) -> None:
        self._key.check_is_operator()

    async def _respond(self) -> None:
        await self._route.respond(self)

    async def load(self) -> None:
        body = LoadAdapterBody.parse(self._body)
        name = body.lora_name
        versions = self._find_base_model(body.model)
        self._check_name_is_free(name, versions, may_replace=body.load_inplace)
        checking_nodes = [_decode_nodes(model)[0] for model in versions]
        # Every version is checked before any is changed, so that a refusal changes nothing.
        entries = [
            await model.cluster.runtime_adapters.check(node, name, body.lora_path)
            for model, node in zip(versions, checking_nodes, strict=True)
        ]
        # Another request may have taken the name during those checks.
        self._check_name_is_free(name, versions, may_replace=body.load_inplace)
        for model, entry in zip(versions, entries, strict=True):
            model.cluster.runtime_adapters.record(entry)
        errors: dict[str, str] = {}
        for model in versions:
            errors |= await model.cluster.runtime_adapters.publish(name, model.cluster.snapshot.reachable)
        log.info(f"The adapter {name} of {versions[0].name} is loaded, with the digest {entries[0].digest[:12]}.")
        warnings = "".join(f" {node_id} cannot run it yet: {error}" for node_id, error in errors.items())
        lacking = [each.title for each in self._services.models.versions_of(versions[0].name) if each not in versions]
        warnings += f" It is not loaded on {', '.join(lacking)}." if lacking else ""
        await self._report(f"Success: LoRA adapter '{name}' added successfully.{warnings}")

    async def unload(self) -> None:
        body = UnloadAdapterBody.parse(self._body)
        name = body.lora_name
        models = self._find_base_model(body.model) if body.model else list(self._services.models)
        owners = [model for model in models if name in model.cluster.runtime_adapters.table.loaded]
        if not owners and any(name in model.cluster.adapters for model in models):
            raise RequestError(f"The adapter {name} comes from --lora-modules, and cannot be unloaded.", "lora_name")
        if not owners:
            raise RequestError(f"No adapter named {name} is loaded.", "lora_name", status=404, code="model_not_found")
        for model in owners:
            model.cluster.runtime_adapters.record(pb.AdapterEntry(name=name, is_unloaded=True))
        for model in owners:
            await model.cluster.runtime_adapters.publish(name, model.cluster.snapshot.reachable)
        log.info(f"The adapter {name} of {owners[0].name} is unloaded.")
        await self._report(f"Success: LoRA adapter '{name}' removed successfully.")

    def _find_base_model(self, name: str | None) -> list[ServedModelContext]:
        """Returns those of its versions that take adapters now."""
        models = self._services.models
        named = [models[each.id] for each in models.snapshot(self._key).find_versions(name)] if name else list(models)
        versions = [model for model in named if _decode_nodes(model)]
        if not versions:
            self._services.model_source.check_healthy()
            raise RequestError("No ready node takes adapters while it runs. Start them with --allowed-lora-sources.")
        if len(names := sorted({model.name for model in versions})) > 1:
            raise RequestError(f"Set model to the adapter's base model: {', '.join(names)}.", "model")
        return versions

    def _check_name_is_free(self, name: str, versions: Sequence[ServedModelContext], *, may_replace: bool) -> None:
        if "@" in name:
            raise RequestError("lora_name cannot have an @, which comes before a model's version.", "lora_name")
        for model in self._services.models:
            is_replaceable = model.name == versions[0].name and name in model.cluster.runtime_adapters.table.loaded
            if name in model.settings.served_names or (name in model.cluster.adapters and not is_replaceable):
                raise RequestError(f"The name {brief(name, 200)} is taken. Choose another.", "lora_name")
            if is_replaceable and model in versions and not may_replace:
                message = f"The adapter {name} is already loaded. Set load_inplace to true to replace it."
                raise RequestError(message, "lora_name")

    async def _report(self, message: str) -> None:
        """The client's next request may reach any router."""
        await asyncio.sleep(_OTHER_ROUTERS_SECONDS)
        await self._send_body(iter([message.encode()]), "text/plain; charset=utf-8")


ADAPTER_ROUTES = (
    AdapterRoute("POST", "/v1/load_lora_adapter", AdapterHandler.load, LoadAdapterBody),
    AdapterRoute("POST", "/v1/unload_lora_adapter", AdapterHandler.unload, UnloadAdapterBody),
)


def _decode_nodes(model: ServedModelContext) -> list[RemoteNode]:
    return with_lora_service(model.cluster.snapshot.decode_nodes)
