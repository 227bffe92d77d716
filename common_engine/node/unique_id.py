"""Refuses a node whose --node-id a running node already has."""

import asyncio
import contextlib
from typing import NoReturn

import grpc

from common_engine.node.daemon_thread import in_daemon_thread
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.membership import HEARTBEAT_SECONDS, ClusterToken, Directory, Member
from common_engine.protocol.rpc import credentials, open_channel
from common_engine.support.errors import StartupError

_STATUS_SECONDS = 2.5


async def refuse_duplicate_id(
    member: Member, own_status: pb.NodeStatus, directory: Directory, token: ClusterToken
) -> NoReturn:
    """Raises StartupError once it finds a node with a better right to the id.

    It never stops looking, because the other node may be frozen or the directory down when this one starts.
    """
    while True:
        listed: list[Member] = []
        with contextlib.suppress(OSError):  # the heartbeat reports it
            listed = await in_daemon_thread(directory.members)
        for other in listed:
            if other.id != member.id or other.start_id == member.start_id:
                continue
            # A node that was killed stays listed for some seconds, so only its own reply shows that it is running.
            status = await _ask_status(other, token)
            if status and "draining" not in (status.state, own_status.state) and _rank(status) < _rank(own_status):
                raise StartupError(
                    f"The {other.role} node at {other.address} already has the --node-id {member.id}. Choose another."
                )
        await asyncio.sleep(HEARTBEAT_SECONDS)


def _rank(status: pb.NodeStatus) -> tuple[bool, float, str]:
    """Both nodes compute the same order, so only one of them leaves: a node that serves comes first, then the older."""
    return status.state == "starting", status.started_at, status.start_id


async def _ask_status(member: Member, token: ClusterToken) -> pb.NodeStatus | None:
    async with open_channel(member.address) as channel:
        try:
            status: pb.NodeStatus = await pb_grpc.NodeStub(channel).Status(
                pb.StatusRequest(), metadata=credentials(token()), timeout=_STATUS_SECONDS
            )
        except grpc.aio.AioRpcError:
            return None
    return status if status.start_id == member.start_id else None
