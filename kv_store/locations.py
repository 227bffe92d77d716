"""The `file://` and `redis://` URLs of directories and stores. A URL may hold a password, so none is quoted whole."""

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

_REDIS_SECONDS = 2.0
# These are the texts of READONLY and MASTERDOWN. Within a script, Redis 6 reports them under another error code.
_REPLICA_REFUSAL = re.compile("read only replica|Link with MASTER is down")
# redis-py quotes the command that failed in a pipeline, and Redis quotes the arguments of one that it does not know.
_QUOTED_COMMAND = re.compile(r"^Command # \d+ .* of pipeline caused error: |,? with args beginning with.*", re.DOTALL)


def is_redis(url: str) -> bool:
    return url.startswith(("redis://", "rediss://"))


def folder_at(url: str, flag: str) -> Path:
    if not url.startswith("file:///"):
        raise StartupError(f"{flag} must be like file:///absolute/folder, redis://host:6379 or rediss://host:6379.")
    return Path(unquote(url.removeprefix("file://")))


def redis_at(url: str, flag: str, password_file: str | None = None) -> "Redis":
    """A server that is down may come up later, but wrong credentials are an error now."""
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    timeouts = {"socket_timeout": _REDIS_SECONDS, "socket_connect_timeout": _REDIS_SECONDS}
    # One retry, for a pooled connection to a server that has restarted or is no longer the primary.
    retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
    try:
        client: Redis = redis.Redis.from_url(
            url, retry=retry, retry_on_error=[redis.ConnectionError], protocol=2, **timeouts
        )
        _reconnect_after_demotion(client.connection_pool)
        if password_file:
            _log_in_from(Path(password_file).expanduser(), client.connection_pool.connection_kwargs, flag)
        client.ping()
    except redis.AuthenticationError:
        advice = f"Give {flag} as redis://:PASSWORD@host:6379."
        if password_file:
            advice = (
                f"Check {flag}-password-file. It is read as UTF-8, and spaces at its ends are part of the password."
            )
        raise StartupError(f"Redis refused the password. {advice}") from None
    except (redis.ConnectionError, redis.TimeoutError) as error:
        if "SSL" in str(error):
            advice = f"For a private authority, add ?ssl_ca_certs=FILE to {flag}."
            raise StartupError(f"TLS with Redis failed ({_describe(error)}). {advice}") from None
        log.warning(f"The Redis of {flag} does not answer ({_describe(error).rstrip('.')}).")
    except TypeError as error:
        raise StartupError(
            f"{flag} has an option that Redis's client does not know: {str(error).split()[-1]}."
        ) from None
    except redis.RedisError as error:
        raise StartupError(f"Cannot use the Redis of {flag}: {_describe(error)}") from None
    except ValueError:
        raise StartupError(f"{flag} is not a valid URL. Percent-encode any special characters in a password.") from None
    return client


def _reconnect_after_demotion(pool: "ConnectionPool") -> None:
    """A managed Redis fails over by pointing its address at a new primary, and the old one stays up as a replica."""
    import redis

    plain_connection: Any = pool.connection_class

    class PrimaryConnection(plain_connection):  # type: ignore[misc]
        def read_response(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().read_response(*args, **kwargs)
            except redis.ResponseError as error:
                if not _REPLICA_REFUSAL.search(str(error)):
                    raise
            # The idle connections lead to the same server, and those that only read would never notice.
            pool.disconnect(inuse_connections=False)
            self.disconnect()
            raise redis.ConnectionError("the server is a read-only replica")

    pool.connection_class = PrimaryConnection


def _log_in_from(path: Path, options: dict[str, Any], flag: str) -> None:
    """The file may change, and a server that restarts with the new password is then reached again."""
    from redis.credentials import CredentialProvider

    user = options.pop("username", None)

    class FromFile(CredentialProvider):
        def get_credentials(self) -> tuple[str] | tuple[str, str]:
            password = path.read_text("utf-8-sig", "replace").rstrip("\r\n")
            return (user, password) if user else (password,)

    if options.pop("password", None):
        raise StartupError(f"The password is given twice. Drop it from {flag}, or drop {flag}-password-file.")
    try:
        FromFile().get_credentials()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check {flag}-password-file.") from None
    options["credential_provider"] = FromFile()


@contextlib.contextmanager
def redis_errors_as_os_errors() -> Iterator[None]:
    import redis

    try:
        yield
    except redis.RedisError as error:
        raise OSError(_describe(error)) from None


def _describe(error: BaseException) -> str:
    """Leaves out a command's arguments, which may be a password, the cluster token or KV."""
    return _QUOTED_COMMAND.sub("", str(error)).strip().partition("\n")[0] or type(error).__name__
