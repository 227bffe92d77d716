"""Which content an adapter's name stands for, as nodes come and go."""

from common_engine.protocol import node_pb2 as pb
from router.cluster.adapter_binding import AdapterBinding

USUAL = {"sql": "1" * 64}
STRAY = {"sql": "2" * 64}


def status_with(adapters):
    return pb.NodeStatus(limits=pb.Limits(adapters=adapters))


def test_a_learned_name_takes_the_majoritys_content_and_keeps_it_when_that_is_gone():
    binding = AdapterBinding({})
    binding.learn([STRAY], has_probed_all=False)
    binding.learn([STRAY, USUAL, USUAL], has_probed_all=True)
    assert binding.served == USUAL
    binding.learn([], has_probed_all=True)
    assert binding.served == {}
    binding.learn([STRAY, STRAY], has_probed_all=True)
    assert binding.served == USUAL
    assert binding.check(status_with(STRAY)) is None


def test_the_routers_own_files_decide_before_any_node_has_them():
    binding = AdapterBinding(USUAL)
    other = {"chat": "3" * 64}
    binding.learn([other], has_probed_all=True)
    assert binding.served == USUAL | other
    assert binding.check(status_with(STRAY | other)).kind == "adapter"
    assert binding.check(status_with(USUAL | other)) is None
    assert binding.check(status_with(other)) is None
