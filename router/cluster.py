"""The router's picture of the nodes. The directory says where they are, and each says itself how it is."""

import asyncio
import logging
from typing import Any

import grpc

from common_engine.errors import RequestError
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.fingerprint import differences
from common_engine.protocol.membership import Directory, Member, Role
from common_engine.protocol.request import Limits
from common_engine.protocol.rpc import credentials, describe, open_channel
from common_engine.protocol.wire import decode_limits
from router.decode_link import DecodeLink

log = logging.getLogger("baton.router")

_POLL_SECONDS = 0.5
_STATUS_DEADLINE_SECONDS = 5.0
# /cluster does not wait longer than this for one slow node.
_REFRESH_SECONDS = 0.5


class RemoteNode:
    def __init__(self, member: Member, token: str, tokenizer_digest: str) -> None:
        self.member = member
        self.status = pb.NodeStatus()
        self.limits = decode_limits(self.status.limits)
        self.fingerprint: dict[str, str] = {}
        self.answers = False
        self.placed = 0  # this router's sequences on it
        self.last_placed = 0
        self._tokenizer_digest = tokenizer_digest
        self._credentials = credentials(token)
        self._channel = open_channel(member.address)
        self._stub = pb_grpc.NodeStub(self._channel)
        self._probe: asyncio.Task[None] | None = None
        self._condition = ""
        self.link = DecodeLink(member.id, self._channel, self._credentials)

    @property
    def ready(self) -> bool:
        return self.answers and self.status.state == "ready" and self.status.tokenizer_digest == self._tokenizer_digest

    def probe(self) -> asyncio.Task[None]:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ask_status())
        return self._probe

    def describe(self) -> dict[str, Any]:
        member, status = self.member, self.status
        identity = {"id": member.id, "role": member.role, "state": status.state, "address": member.address}
        process = {"pid": status.pid, "workers": list(status.workers), "model": status.model, "kernels": status.kernels}
        return identity | process | {name: getattr(status.load, name) for name in pb.Load.DESCRIPTOR.fields_by_name}

    async def close(self) -> None:
        self.link.drop("it left the cluster")
        if self._probe:
            self._probe.cancel()
        await self._channel.close()

    async def _ask_status(self) -> None:
        try:
            status = await self._stub.Status(
                pb.StatusRequest(), metadata=self._credentials, timeout=_STATUS_DEADLINE_SECONDS
            )
        except grpc.aio.AioRpcError as error:
            return self._lose(describe(error))
        if status.start_id != self.member.start_id:
            return self._lose("another node has taken its address")
        self.status, self.answers = status, True
        self.limits, self.fingerprint = decode_limits(status.limits), dict(status.fingerprint)
        if status.tokenizer_digest == self._tokenizer_digest:
            return self._note(f"is {status.state}", logging.DEBUG if status.state == "starting" else logging.INFO)
        return self._note(f"gets no requests, as its model ({status.model}) has another tokeniser", logging.WARNING)

    def _lose(self, reason: str) -> None:
        self.answers = False
        self.link.drop(reason)
        if self.status.state == "draining":
            self._note("has left", logging.INFO)
        else:
            # A node that fails to start says why itself.
            is_noise = self.status.state != "ready" and "failed to connect" in reason
            self._note("does not answer", logging.DEBUG if is_noise else logging.WARNING, f": {reason}")

    def _note(self, condition: str, level: int, detail: str = ".") -> None:
        if condition != self._condition:
            log.log(level, f"{self.member.id} {condition}{detail}")
        self._condition = condition


class Cluster:
    def __init__(
        self, directory: Directory, token: str, model: str, tokenizer_digest: str, expected_nodes: int = 0
    ) -> None:
        """It is not healthy until `expected_nodes` have been ready at once."""
        self._directory = directory
        self._token = token
        self._tokenizer_digest = tokenizer_digest
        self._expected_nodes = expected_nodes
        self._model = model
        self._warned: set[Member] = set()
        self._nodes: dict[Member, RemoteNode] = {}

    @property
    def nodes(self) -> list[RemoteNode]:
        return sorted((node for node in self._nodes.values() if node.answers), key=lambda node: node.member.id)

    @property
    def healthy(self) -> bool:
        self._count_arrivals()
        return not self._expected_nodes and bool(self.ready("decode"))

    @property
    def context(self) -> int | None:
        return self.limits().context if self.healthy else None

    def ready(self, role: Role) -> list[RemoteNode]:
        """One model can lie at different paths, so nodes are told apart by their weights."""
        nodes = [node for node in self._nodes.values() if node.ready]
        ours = {node.fingerprint["weights"] for node in nodes if node.status.model == self._model}
        return [
            node for node in nodes if node.member.role == role and (not ours or node.fingerprint["weights"] in ours)
        ]

    def limits(self) -> Limits:
        """Those of the largest decode nodes. Pools that are sized from free memory differ a little, and count alike."""
        if not self.healthy:
            raise unavailable()
        ordered = sorted((node.limits for node in self.ready("decode")), key=lambda limits: limits.context)
        return next(limits for limits in ordered if limits.context >= 0.9 * ordered[-1].context)

    async def refresh(self) -> None:
        if self._nodes:
            await asyncio.wait([node.probe() for node in self._nodes.values()], timeout=_REFRESH_SECONDS)

    async def watch(self) -> None:
        try:
            while True:
                await self._sync(await self._listed())
                await asyncio.sleep(_POLL_SECONDS)
                self._count_arrivals()
                self._warn_of_unlike_nodes()
        finally:
            await asyncio.gather(*(node.close() for node in self._nodes.values()))

    def _count_arrivals(self) -> None:
        if sum(node.ready for node in self._nodes.values()) >= self._expected_nodes:
            self._expected_nodes = 0

    def _warn_of_unlike_nodes(self) -> None:
        used = self.ready("decode")
        self._warned &= self._nodes.keys()
        for node in (node for node in self._nodes.values() if node.ready and node.member.role == "decode"):
            if (
                used
                and node.member not in self._warned
                and (unlike := differences(node.fingerprint, used[0].fingerprint))
            ):
                self._warned.add(node.member)
                effect = "so their answers will differ" if node in used else "and gets no requests"
                log.warning(f"{node.member.id} differs from {used[0].member.id} in {unlike}, {effect}.")

    async def _listed(self) -> set[Member]:
        try:
            return set(await asyncio.to_thread(self._directory.members))
        except OSError:
            return set(self._nodes)

    async def _sync(self, listed: set[Member]) -> None:
        # A node that still answers stays, whatever has happened to the directory.
        for member in [member for member, node in self._nodes.items() if member not in listed and not node.answers]:
            await self._nodes.pop(member).close()
        for member in listed - self._nodes.keys():
            self._nodes[member] = RemoteNode(member, self._token, self._tokenizer_digest)
        for node in self._nodes.values():
            node.probe()


def unavailable() -> RequestError:
    return RequestError("No decode node is ready. Try again shortly; /cluster lists the nodes.", status=503)
