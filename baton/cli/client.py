"""What `baton status` and `baton chat` share: talking to a router."""

import contextlib
import re
from collections.abc import Iterator

import httpx

from baton.config import ClientSettings
from common_engine.support.errors import StartupError, first_line


class RouterError(StartupError):
    """The router could not be reached, or refused."""


def base_url(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def without_credentials(text: str) -> str:
    """The text, less the user and password of any URL in it."""
    return re.sub(r"(^|://)[^/\s]*@", r"\1", text)


def is_local(url: str) -> bool:
    """Then no proxy is used."""
    return bool(re.match(r"\w+://(127\.0\.0\.1|localhost|\[::1\])(:\d*)?(/|$)", url))


@contextlib.contextmanager
def connect(settings: ClientSettings) -> Iterator[httpx.Client]:
    url = base_url(settings.url)
    try:
        with httpx.Client(base_url=url, timeout=httpx.Timeout(600, connect=5), trust_env=not is_local(url)) as client:
            if settings.api_key:
                client.headers["authorization"] = f"Bearer {settings.api_key[0]}"
            yield client
    except (httpx.TransportError, httpx.InvalidURL) as error:
        raise RouterError(
            f"No router answers at {without_credentials(url)} ({first_line(error)}). Run `baton up`, or check --url."
        ) from None


def check(response: httpx.Response) -> None:
    if response.is_success:
        return
    if response.status_code == 401:
        raise RouterError("The router wants an API key that it knows. Check --api-key.")
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = without_credentials(f"{response.url} answered with status {response.status_code}. Check --url.")
    raise RouterError(message)
