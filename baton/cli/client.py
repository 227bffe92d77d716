"""The HTTP client with which commands such as `baton status` and `baton chat` talk to a router."""

import contextlib
import re
import ssl
from collections.abc import Iterator
from typing import Any

import httpx

from baton.config import ClientSettings
from common_engine.support.errors import StartupError, first_line


class RouterError(StartupError):
    """The router could not be reached, or it returned an error."""


def base_url(url: str) -> str:
    """Accepts `host:port`, and the URL with `/v1` that OpenAI's clients are given."""
    if "://" not in url:
        url = f"http://{url}"
    return url.rstrip("/").removesuffix("/v1")


def without_credentials(text: str) -> str:
    """Removes the user name and the password from every URL in the text."""
    return re.sub(r"(^|://)[^/\s]*@", r"\1", text)


def is_local(url: str) -> bool:
    """Tells whether the URL names this machine, in which case a client must bypass any proxy."""
    return bool(re.match(r"\w+://(127\.0\.0\.1|localhost|\[::1\])(:\d*)?(/|$)", url))


@contextlib.contextmanager
def connect(settings: ClientSettings) -> Iterator[httpx.Client]:
    url = base_url(settings.url)
    try:
        # `trust_env=False` also makes httpx ignore SSL_CERT_FILE, so OpenSSL's default context is passed.
        options: dict[str, Any] = {"trust_env": False, "verify": ssl.create_default_context()} if is_local(url) else {}
        with httpx.Client(base_url=url, timeout=httpx.Timeout(600, connect=5), **options) as client:
            if settings.api_key:
                client.headers["authorization"] = f"Bearer {settings.api_key[0]}"
            yield client
    except (httpx.TransportError, httpx.InvalidURL) as error:
        is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        advice = "Name its authority's file in SSL_CERT_FILE" if is_untrusted else "Run `baton up`, or check --url"
        raise RouterError(f"No router answers at {without_credentials(url)} ({first_line(error)}). {advice}.") from None


def check(response: httpx.Response) -> None:
    """Turns an error response into a RouterError with the router's own message."""
    if response.is_success:
        return
    if response.status_code == 401:
        raise RouterError("The router requires a valid API key. Check --api-key.")
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = without_credentials(f"{response.url} returned status {response.status_code}. Check --url.")
    raise RouterError(message)
