"""Opens the `file://` and `redis://` URLs that name a directory or a store.

A Redis URL may hold a password, so no message quotes one whole. `flag` is the command-line flag that gave the URL.
The Redis client is imported only when it is needed, so that a cluster without Redis does not wait for it to load.
"""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from common_engine.support.errors import StartupError

if TYPE_CHECKING:
    from redis import ConnectionPool, Redis

log = logging.getLogger("baton.kv")

_REDIS_TIMEOUT_SECONDS = 2.0
# This matches the READONLY and MASTERDOWN errors by their text, because within a script Redis 6 changes their code.
_REPLICA_ERROR = re.compile("read only replica|Link with MASTER is down")
# redis-py quotes the command that failed in a pipeline, and Redis quotes the arguments of one that it does not know.
_QUOTED_COMMAND = re.compile(r"^Command # \d+ .* of pipeline caused error: |,? with args beginning with.*", re.DOTALL)


def is_redis(url: str) -> bool:
    return url.startswith(("redis://", "rediss://"))


def parse_folder_url(url: str, flag: str) -> Path:
    if not url.startswith("file:///"):
        raise StartupError(f"{flag} must be like file:///absolute/folder, redis://host:6379 or rediss://host:6379.")
    return Path(unquote(url.removeprefix("file://")))


def connect_redis(url: str, flag: str, password_file: str | None = None) -> "Redis":
    """A server that is down only causes a warning, as it may come up later. Wrong settings raise StartupError."""
    import redis

    try:
        client = _new_client(url)
        if password_file:
            _use_password_file(client.connection_pool, Path(password_file).expanduser(), flag)
        client.ping()
    except redis.AuthenticationError:
        if password_file:
            advice = (
                f"Check {flag}-password-file. It is read as UTF-8, and spaces at its ends are part of the password."
            )
        else:
            advice = f"Give {flag} as redis://:PASSWORD@host:6379."
        raise StartupError(f"Redis refused the password. {advice}") from None
    except (redis.ConnectionError, redis.TimeoutError) as error:
        if "SSL" in str(error):
            advice = f"For a private authority, add ?ssl_ca_certs=FILE to {flag}."
            raise StartupError(f"TLS with Redis failed ({_redacted(error)}). {advice}") from None
        log.warning(f"The Redis of {flag} does not answer ({_redacted(error).rstrip('.')}).")
    except TypeError as error:
        # The URL's query becomes keyword arguments, and Python's message ends with the one that is unknown.
        option = str(error).split()[-1]
        raise StartupError(f"{flag} has an option that Redis's client does not know: {option}.") from None
    except redis.RedisError as error:
        raise StartupError(f"Cannot use the Redis of {flag}: {_redacted(error)}") from None
    except ValueError:
        raise StartupError(f"{flag} is not a valid URL. Percent-encode any special characters in a password.") from None
    return client


@contextlib.contextmanager
def redis_errors_as_os_errors() -> Iterator[None]:
    """Directories and stores raise OSError, whatever they are kept in."""
    import redis

    try:
        yield
    except redis.RedisError as error:
        raise OSError(_redacted(error)) from None


def _new_client(url: str) -> "Redis":
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    client: Redis = redis.Redis.from_url(
        url,
        # One retry replaces an idle connection to a server that has restarted or is no longer the primary.
        retry=Retry(NoBackoff(), retries=1, supported_errors=(redis.ConnectionError,)),
        retry_on_error=[redis.ConnectionError],
        protocol=2,
        socket_timeout=_REDIS_TIMEOUT_SECONDS,
        socket_connect_timeout=_REDIS_TIMEOUT_SECONDS,
    )
    _reconnect_after_demotion(client.connection_pool)
    return client


def _reconnect_after_demotion(connections: "ConnectionPool") -> None:
    """Drops the connections to a server that turns out to be a replica.

    A managed Redis fails over by pointing its address at a new primary, while the old one stays up as a replica.
    """
    import redis

    base_class: Any = connections.connection_class

    class PrimaryConnection(base_class):  # type: ignore[misc]
        def read_response(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().read_response(*args, **kwargs)
            except redis.ResponseError as error:
                if not _REPLICA_ERROR.search(str(error)):
                    raise
            # The idle connections lead to the same server, and those that only read would never notice.
            connections.disconnect(inuse_connections=False)
            self.disconnect()
            raise redis.ConnectionError("the server is a read-only replica")

    connections.connection_class = PrimaryConnection


def _use_password_file(connections: "ConnectionPool", path: Path, flag: str) -> None:
    """Reads the file anew for each connection, so that a server which restarts with a new password is reached again."""
    from redis.credentials import CredentialProvider

    options = connections.connection_kwargs
    username = options.pop("username", None)

    class FileCredentials(CredentialProvider):
        def get_credentials(self) -> tuple[str] | tuple[str, str]:
            password = path.read_text(encoding="utf-8-sig", errors="replace").rstrip("\r\n")
            return (username, password) if username else (password,)

    if options.pop("password", None):
        raise StartupError(f"The password is given twice. Drop it from {flag}, or drop {flag}-password-file.")
    credentials = FileCredentials()
    try:
        credentials.get_credentials()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check {flag}-password-file.") from None
    options["credential_provider"] = credentials


def _redacted(error: BaseException) -> str:
    """Returns the error's first line without any command's arguments, which may be a password, a token or KV."""
    first_line = _QUOTED_COMMAND.sub("", str(error)).strip().partition("\n")[0]
    return first_line or type(error).__name__
