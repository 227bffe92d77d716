import pytest

from tests.support.redis_server import RedisServer


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["folder", "redis"])
def url(request, tmp_path):
    """An empty location of each kind, for a directory or a store."""
    if request.param == "folder":
        return tmp_path.as_uri()
    return request.getfixturevalue("redis").url
