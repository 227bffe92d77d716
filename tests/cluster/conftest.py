import pytest

from tests.support.cluster import Cluster, baton_up


@pytest.fixture(scope="session")
def launched(tiny_model, tmp_path_factory):
    """A launcher with one prefill and one decode node, and its client. Tests that inject no fault share it."""
    with baton_up(tmp_path_factory.mktemp("up"), tiny_model, max_num_batched_tokens=128, max_num_seqs=16) as both:
        yield both


@pytest.fixture
def api(launched):
    yield launched[1]
    launched[1].wait_until_idle()


@pytest.fixture
def cluster(tiny_model, tmp_path):
    """A cluster of the tiny model for one test, with no processes yet."""
    with Cluster(tmp_path, tiny_model) as cluster:
        yield cluster
