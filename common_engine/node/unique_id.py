"""Stops a node whose --node-id another running node already has."""

import asyncio
from typing import NoReturn

import grpc

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.membership import HEARTBEAT_SECONDS, ClusterToken, Directory, Member
from common_engine.protocol.rpc import credentials, open_channel
from common_engine.support.daemon_thread import in_daemon_thread
from common_engine.support.errors import StartupError

_STATUS_TIMEOUT_SECONDS = 2.5


async def refuse_duplicate_id(
    member: Member, own_status: pb.NodeStatus, directory: Directory, token: ClusterToken
) -> NoReturn:
    """Raises StartupError once it finds a node that has the same id and takes precedence.

    It never stops looking, because the other node may be frozen, or the directory down, when this one starts.
    """
    while True:
        for other in await _others_with_same_id(member, directory):
            # A node that was killed stays listed for some seconds, so only its own reply shows that it is running.
            other_status = await _fetch_status(other, token)
            if other_status is not None and _takes_precedence(other_status, own_status):
                raise StartupError(
                    f"The {other.role} node at {other.address} already has the --node-id {member.id}. Choose another."
                )
        await asyncio.sleep(HEARTBEAT_SECONDS)


async def _others_with_same_id(member: Member, directory: Directory) -> list[Member]:
    try:
        members = await in_daemon_thread(directory.members)
    except OSError:
        # The heartbeat already logs an outage of the directory.
        return []
    return [other for other in members if other.id == member.id and other.start_id != member.start_id]


def _takes_precedence(other: pb.NodeStatus, own: pb.NodeStatus) -> bool:
    """A node that serves comes before one that is starting, and then the older comes first.

    Both nodes compute the same order, so only one of them exits. A draining node may share its id with its replacement.
    """
    if "draining" in (other.state, own.state):
        return False

    def order(status: pb.NodeStatus) -> tuple[bool, float, str]:
        return status.state == "starting", status.started_at, status.start_id

    return order(other) < order(own)


async def _fetch_status(member: Member, token: ClusterToken) -> pb.NodeStatus | None:
    """Returns None if the member does not reply, or if another node has taken its address."""
    async with open_channel(member.address) as channel:
        try:
            status: pb.NodeStatus = await pb_grpc.NodeStub(channel).Status(
                pb.StatusRequest(), metadata=credentials(token()), timeout=_STATUS_TIMEOUT_SECONDS
            )
        except grpc.aio.AioRpcError:
            return None
    return status if status.start_id == member.start_id else None
