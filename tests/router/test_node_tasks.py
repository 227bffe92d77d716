"""The router uses a node only for the tasks that the node reports."""

import pytest

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.membership import Member
from common_engine.protocol.rpc import new_server
from router.clock import RunningClock
from router.cluster.cluster import ClusterSnapshot
from router.cluster.remote_node import RemoteNode
from router.placement.prefix_index import StoreIndex

START_ID = "start"
TASK_OF_A_LATER_RELEASE = 99


def token():
    return "secret"


class ReadyNode(pb_grpc.NodeServicer):
    def __init__(self, tasks):
        self.tasks = tasks

    async def Status(self, request, context):
        limits = pb.Limits(tasks=self.tasks)
        return pb.NodeStatus(start_id=START_ID, state="ready", fingerprint={"weights": "w"}, limits=limits)


@pytest.mark.parametrize(
    ("role", "reported", "expected"),
    [
        ("decode", [pb.TASK_GENERATE], ["generate"]),
        ("prefill", [pb.TASK_PREFILL], ["prefill"]),
        ("decode", [pb.TASK_PREFILL], ["prefill"]),
        ("prefill", [pb.TASK_PREFILL, pb.TASK_GENERATE], ["generate", "prefill"]),
        ("decode", [TASK_OF_A_LATER_RELEASE], []),
        # A node of the previous release reports no tasks.
        ("decode", [], ["generate"]),
        ("prefill", [], ["prefill"]),
    ],
)
async def test_a_node_is_listed_and_used_for_its_tasks(role, reported, expected):
    server = new_server(token, START_ID)
    pb_grpc.add_NodeServicer_to_server(ReadyNode(reported), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    node = RemoteNode(
        Member("node", role, f"127.0.0.1:{port}", START_ID),
        token,
        find_exclusion=lambda status: None,
        clock=RunningClock(),
        store=StoreIndex(),
        on_status=lambda has_changed: None,
    )
    try:
        await node.probe()
        assert node.ready
        assert node.describe({})["tasks"] == expected
        snapshot = ClusterSnapshot([node])
        assert snapshot.decode_nodes == ([node] if "generate" in expected else [])
        assert snapshot.prefill_nodes == ([node] if "prefill" in expected else [])
    finally:
        await node.close()
        await server.stop(None)
