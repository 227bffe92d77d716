"""The router's TLS certificate, which is loaded again when its files change."""

import asyncio
import ssl
from pathlib import Path

from common_engine.config.fields import flag
from common_engine.support.errors import StartupError, first_line
from router.config import HttpSettings
from router.watched_file import WatchedFile


class Tls:
    def __init__(self, settings: HttpSettings) -> None:
        assert settings.ssl_certfile
        self.context = make_ssl_context(settings)
        self._settings = settings
        # A pair that does not match would break the context that is in use, so each change is tried on a new one first.
        paths = filter(None, [settings.ssl_certfile, settings.ssl_keyfile])
        self._files = [WatchedFile(path, lambda _: make_ssl_context(settings)) for path in paths]

    async def watch(self) -> None:
        def reload(_: ssl.SSLContext) -> None:
            _load_certificate(self.context, self._settings)

        await asyncio.gather(*(file.watch(reload) for file in self._files))


def make_ssl_context(settings: HttpSettings) -> ssl.SSLContext:
    for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
        if (path := getattr(settings, name)) and not Path(path).expanduser().is_file():
            raise StartupError(f"{flag(name)} names {path}, which is not a file.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_certificate(context, settings)
    try:
        if settings.ssl_ca_certs:
            context.load_verify_locations(Path(settings.ssl_ca_certs).expanduser())
        if settings.ssl_ciphers:
            context.set_ciphers(settings.ssl_ciphers)
    except OSError as error:
        raise StartupError(f"Check --ssl-ca-certs and --ssl-ciphers: {first_line(error)}") from None
    return context


def _load_certificate(context: ssl.SSLContext, settings: HttpSettings) -> None:
    assert settings.ssl_certfile
    key_file = Path(settings.ssl_keyfile).expanduser() if settings.ssl_keyfile else None
    try:
        # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
        context.load_cert_chain(Path(settings.ssl_certfile).expanduser(), key_file, password="")
    except OSError as error:
        raise StartupError(
            f"Give a PEM certificate as --ssl-certfile, and its unencrypted key as --ssl-keyfile ({first_line(error)})."
        ) from None
