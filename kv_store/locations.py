"""The `file://` and `redis://` URLs of directories and stores. A URL may hold a password, so none is quoted whole."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from common_engine.errors import StartupError, first_line

if TYPE_CHECKING:
    from redis import Redis

log = logging.getLogger("baton.kv")

_REDIS_SECONDS = 2.0


def is_redis(url: str) -> bool:
    return url.startswith(("redis://", "rediss://"))


def folder_at(url: str, flag: str) -> Path:
    if not url.startswith("file:///"):
        raise StartupError(f"{flag} must be like file:///absolute/folder, redis://host:6379 or rediss://host:6379.")
    return Path(unquote(url.removeprefix("file://")))


def redis_at(url: str, flag: str, password: str | None = None) -> "Redis":
    """A server that is down may come up later, but wrong credentials are an error now."""
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    timeouts = {"socket_timeout": _REDIS_SECONDS, "socket_connect_timeout": _REDIS_SECONDS}
    # One retry, for a pooled connection to a server that has restarted.
    retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
    try:
        client: Redis = redis.Redis.from_url(url, password=password, retry=retry, protocol=2, **timeouts)
        client.ping()
    except redis.AuthenticationError:
        advice = f"Check {flag}-password." if password else f"Give {flag} as redis://:PASSWORD@host:6379."
        raise StartupError(f"Redis refused the password. {advice}") from None
    except (redis.ConnectionError, redis.TimeoutError) as error:
        if "SSL" in str(error):
            advice = f"For a private authority, add ?ssl_ca_certs=FILE to {flag}."
            raise StartupError(f"TLS with Redis failed ({first_line(error)}). {advice}") from None
        log.warning(f"The Redis of {flag} does not answer ({first_line(error).rstrip('.')}).")
    except TypeError as error:
        raise StartupError(
            f"{flag} has an option that Redis's client does not know: {str(error).split()[-1]}."
        ) from None
    except redis.RedisError as error:
        raise StartupError(f"Cannot use the Redis of {flag}: {first_line(error)}") from None
    except ValueError:
        raise StartupError(f"{flag} is not a valid URL. Percent-encode any special characters in a password.") from None
    return client


@contextlib.contextmanager
def redis_errors_as_os_errors() -> Iterator[None]:
    import redis

    try:
        yield
    except redis.RedisError as error:
        raise OSError(first_line(error)) from None
