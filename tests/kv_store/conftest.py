import pytest

from tests.support.redis_server import RedisServer


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["folder", "redis"])
def url(request, tmp_path):
    return tmp_path.as_uri() if request.param == "folder" else request.getfixturevalue("redis").url
