"""Builds the application: the routes of each API dialect and of stored state, the operator's, and /openapi.json."""

import asyncio
import importlib
import importlib.metadata
import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

import router.api
from common_engine.support.errors import RequestError
from router.api.interface import Body, Dialect, GetRoute, InferenceRoute, Json, Route
from router.api.lazy_json import json_parts
from router.api.openai.routes import DIALECT as DEFAULT_DIALECT
from router.config import HttpSettings
from router.console.routes import add_console_routes
from router.http.access import AccessMiddleware, RequestContext
from router.http.adapter_handlers import ADAPTER_ROUTES, AdapterHandler, AdapterRoute
from router.http.errors import error_response
from router.http.handler import ConversionHandler
from router.http.inference_handler import InferenceHandler
from router.http.root_path import RootPathMiddleware
from router.http.state_handlers import STATE_ROUTES, StateHandler, StateRoute
from router.models.context import ServedModelContext
from router.services import Services

# These routes belong to no dialect, since they run no model.
_OTHER_ROUTES: Sequence[StateRoute | AdapterRoute] = (*STATE_ROUTES, *ADAPTER_ROUTES)
# Browsers take a * here literally for a request with cookies, so each header is named.
_EXPOSED_HEADERS = (
    *("retry-after", "x-request-id", "x-baton-prefill-node", "x-baton-decode-node", "x-baton-model-version"),
    *(f"x-ratelimit-{kind}-{unit}" for kind in ("limit", "remaining", "reset") for unit in ("requests", "tokens")),
)


@dataclass(frozen=True)
class RouteApp:
    """The ASGI application of one route that has a `Handler`."""

    services: Services
    route: Route | StateRoute | AdapterRoute

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        RequestContext.of(scope).route = self.route.path
        request = Request(scope, receive)
        if isinstance(self.route, InferenceRoute):
            await InferenceHandler(self.services, self.route, request, send).run()
        elif isinstance(self.route, StateRoute):
            await StateHandler(self.services, self.route, request, send).run()
        elif isinstance(self.route, AdapterRoute):
            await AdapterHandler(self.services, self.route, request, send).run()
        else:
            await ConversionHandler(self.services, self.route, request, send).run()


def find_dialects() -> list[Dialect]:
    """Each folder in router/api is a dialect, and has a `routes.py` that defines `DIALECT`."""
    folders = [module.name for module in pkgutil.iter_modules(router.api.__path__) if module.ispkg]
    return [importlib.import_module(f"router.api.{folder}.routes").DIALECT for folder in folders]


def create_app(services: Services, dialects: Sequence[Dialect]) -> FastAPI:
    app = FastAPI(title="Baton", docs_url=None, redoc_url=None, openapi_url=None, redirect_slashes=False)
    dialects_by_path = {}
    for dialect in dialects:
        for route in dialect.post_routes:
            app.router.add_route(route.path, RouteApp(services, route), methods=["POST"])  # type: ignore[arg-type]
            dialects_by_path[route.path] = dialect
        for get_route in dialect.get_routes:
            _add_get_route(app, services, get_route)
            dialects_by_path[get_route.path] = dialect
    for each in _OTHER_ROUTES:
        app.router.add_route(each.path, RouteApp(services, each), methods=[each.method])  # type: ignore[arg-type]
    _add_operator_routes(app, services)
    add_console_routes(app, services)
    app.add_middleware(
        AccessMiddleware, services=services, dialects_by_path=dialects_by_path, default_dialect=DEFAULT_DIALECT
    )
    _add_root_path_and_cors(app, services.settings)
    description = _describe_api(app, [route for dialect in dialects for route in dialect.post_routes])
    if services.settings.path_prefix:
        description["servers"] = [{"url": services.settings.path_prefix}]

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return _json_response(description)

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        context = RequestContext.of(request.scope)
        context.record_error(error)
        return error_response(error, context.dialect)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        dialect = RequestContext.of(request.scope).dialect
        return error_response(RequestError(message, status=error.status_code), dialect, error.headers)

    return app


def _add_root_path_and_cors(app: FastAPI, settings: HttpSettings) -> None:
    """These run before the API key is checked, since a browser's preflight request has none."""
    if settings.path_prefix:
        app.add_middleware(RootPathMiddleware, root_path=settings.path_prefix)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods or ["*"],
            allow_headers=settings.allowed_headers or ["*"],
            allow_credentials=settings.allow_credentials,
            expose_headers=_EXPOSED_HEADERS,
        )


def _add_get_route(app: FastAPI, services: Services, route: GetRoute) -> None:
    async def respond(request: Request) -> Response:
        models = services.models.snapshot(RequestContext.of(request.scope).key)
        return _json_response(route.respond(models, **request.path_params))

    parameters = _path_parameters(route.path)
    app.add_api_route(route.path, respond, name=route.respond.__name__, openapi_extra={"parameters": parameters})


def _add_operator_routes(app: FastAPI, services: Services) -> None:
    @app.get("/livez")
    @app.head("/livez", include_in_schema=False)
    async def livez() -> Response:
        return _json_response({"status": "ok"})

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        services.model_source.check_healthy()
        if services.siblings:
            await services.siblings.check_started()
        return _json_response({"status": "ok"})

    @app.get("/readyz")
    @app.head("/readyz", include_in_schema=False)
    async def readyz() -> Response:
        services.model_source.check_ready()
        if services.siblings:
            await services.siblings.check_started()
        return _json_response({"status": "ok"})

    @app.get("/cluster")
    async def cluster(request: Request) -> Response:
        RequestContext.of(request.scope).key.check_is_operator()
        await asyncio.gather(*(model.cluster.refresh() for model in services.models))
        models = list(services.models)
        return _json_response(
            {
                "name": services.settings.cluster_name,
                "model": models[0].name if models else None,
                "models": [_describe_model(model, services.models.shares(model.name)) for model in models],
                "nodes": [node for model in models for node in _describe_nodes(model)],
            }
        )

    @app.get("/metrics")
    async def metrics() -> Response:
        families = await services.siblings.collect_metrics() if services.siblings else services.metrics.collect()
        return Response(services.metrics.render(families), media_type=CONTENT_TYPE_LATEST)


def _describe_model(model: ServedModelContext, shares: Mapping[str, float]) -> Json:
    return {
        "name": model.name,
        "version": model.version or None,
        "system_fingerprint": model.system_fingerprint,
        "share": shares.get(model.version, 0),
        "is_ready": model.cluster.healthy,
        "adapters": sorted(model.cluster.adapters),
    }


def _describe_nodes(model: ServedModelContext) -> list[Json]:
    served_as = {"model_name": model.name, "model_version": model.version or None}
    adapters = model.cluster.adapters
    return [
        node.describe({**adapters, **node.limits.adapters}) | served_as for node in model.cluster.snapshot.reachable
    ]


def _describe_api(app: FastAPI, post_routes: Sequence[Route]) -> Json:
    """These routes parse their bodies away from the event loop, so FastAPI does not know their schemas."""
    # A clone that is run without being installed has no version.
    version = next((package.version for package in importlib.metadata.distributions(name="baton")), "unknown")
    description = get_openapi(title=app.title, version=version, routes=app.routes)
    operations: list[tuple[str, str, type[Body] | None]] = [
        ("POST", route.path, route.body_type) for route in post_routes
    ]
    operations += [(route.method, route.path, route.body_type) for route in _OTHER_ROUTES]
    references, schemas = models_json_schema(
        [(body_type, "validation") for _, _, body_type in operations if body_type],
        ref_template="#/components/schemas/{model}",
    )
    description.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    for method, path, body_type in operations:
        operation: Json = {
            "operationId": method.lower() + re.sub(r"\W", "_", path),
            "parameters": _path_parameters(path),
            "responses": {
                "200": {"description": "Successful Response", "content": {"application/json": {"schema": {}}}}
            },
        }
        if body_type:
            content = {body_type.content_type: {"schema": references[body_type, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        description["paths"].setdefault(path, {})[method.lower()] = operation
    return description


def _path_parameters(path: str) -> list[Json]:
    names = compile_path(path)[2]
    return [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]


def _json_response(body: Json) -> Response:
    return Response(b"".join(json_parts(body)), media_type="application/json")
