"""Fetches images from the hosts that `--allowed-media-domains` names, and from no others."""

import asyncio
import functools
import ssl
from collections.abc import Callable, Sequence

import httpx

from common_engine.config import MediaInputSettings
from common_engine.support.errors import RequestError, brief, first_line
from common_engine.support.sizes import format_size

_FETCH_SECONDS = 20
_MAX_REDIRECTS = 5
# A compressed response could grow without bound as it is read. Some hosts refuse a client that does not name itself.
_HEADERS = {"accept-encoding": "identity", "user-agent": "baton"}


class UrlsNeeded(Exception):
    """A request cannot be prepared until `fetch_urls` has fetched these URLs."""

    def __init__(self, urls: list[str]) -> None:
        super().__init__(urls)
        self.urls = urls


def check_url(url: str | httpx.URL, settings: MediaInputSettings) -> None:
    """The URL is parsed by the library that will fetch it, so that the two cannot disagree on its host."""
    try:
        parsed = httpx.URL(url)
        host = parsed.host
    except (httpx.InvalidURL, UnicodeError):
        raise RequestError(f"An image's URL is malformed: {brief(str(url))}.", "messages") from None
    if parsed.scheme not in ("http", "https"):
        raise RequestError(f"An image's URL must start with data:, http: or https:, not {brief(str(url))}.", "messages")
    if host not in {domain.lower().strip("[]") for domain in settings.allowed_media_domains or ()}:
        raise RequestError(
            f"Images are not fetched from {brief(host)}, as --allowed-media-domains does not name it. "
            "Send the image as a data URL.",
            "messages",
        )


async def fetch_urls(
    urls: Sequence[str], settings: MediaInputSettings, on_bytes: Callable[[int], None] = lambda count: None
) -> dict[str, bytes]:
    """`on_bytes` hears of the data as it arrives, and may stop the fetch by raising."""

    async def check_request(request: httpx.Request) -> None:
        check_url(request.url, settings)

    tls_context = await asyncio.to_thread(_tls_context)
    client = httpx.AsyncClient(
        verify=tls_context, headers=_HEADERS, timeout=None, event_hooks={"request": [check_request]}
    )
    contents = {}
    async with client:
        deadline = asyncio.get_running_loop().time() + _FETCH_SECONDS
        for url in urls:
            try:
                async with asyncio.timeout_at(deadline):
                    contents[url] = await _fetch(client, url, settings.max_image_bytes, on_bytes)
            except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, TimeoutError) as error:
                cause = f"it took over {_FETCH_SECONDS} s" if isinstance(error, TimeoutError) else first_line(error)
                raise RequestError(f"Cannot fetch the image {brief(url, 200)}: {cause}", "messages") from None
    return contents


async def _fetch(client: httpx.AsyncClient, url: str, max_bytes: int, on_bytes: Callable[[int], None]) -> bytes:
    """It follows redirects itself, because httpx would read the whole body of each."""
    request = client.build_request("GET", url)
    for _ in range(1 + _MAX_REDIRECTS):
        response = await client.send(request, stream=True)
        try:
            if response.next_request is None:
                return await _read_body(response, max_bytes, on_bytes)
        finally:
            await response.aclose()
        request = response.next_request
    raise httpx.TooManyRedirects(f"it redirects more than {_MAX_REDIRECTS} times")


async def _read_body(response: httpx.Response, max_bytes: int, on_bytes: Callable[[int], None]) -> bytes:
    if not response.is_success:
        raise httpx.HTTPError(f"its server answered {response.status_code}")
    body = bytearray()
    async for part in response.aiter_raw():
        if len(body) + len(part) > max_bytes:
            raise httpx.HTTPError(f"it is above the limit of {format_size(max_bytes)} (--max-image-size)")
        on_bytes(len(part))
        body += part
    return bytes(body)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Reading the certificates takes long enough to hold up an event loop."""
    return httpx.create_ssl_context()
