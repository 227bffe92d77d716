"""Serves the console, which is the page at /, and the API's reference at /docs.

The files hold no data, so they need no API key. A page asks for one when the router refuses its request for data.
"""

import importlib.resources
from collections.abc import Awaitable, Callable

import orjson
from fastapi import FastAPI, Request, Response

from router.console.paths import STATE_PATH, STATIC_FILES
from router.console.state import collect_state
from router.http.access import RequestContext
from router.services import Services

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Even if some text were taken for markup, it could neither run nor reach another site.
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def add_console_routes(app: FastAPI, services: Services) -> None:
    for path, name in STATIC_FILES.items():
        app.add_api_route(path, _file_endpoint(name), methods=["GET", "HEAD"], include_in_schema=False)

    @app.get(STATE_PATH, include_in_schema=False)
    async def state(request: Request) -> Response:
        RequestContext.of(request.scope).key.check_is_operator()
        content = orjson.dumps(await collect_state(services))
        return Response(content, media_type="application/json", headers={"cache-control": "no-store"})


def _file_endpoint(name: str) -> Callable[[], Awaitable[Response]]:
    content = importlib.resources.files(__package__).joinpath("static", name).read_bytes()

    async def endpoint() -> Response:
        return Response(content, media_type=_MEDIA_TYPES[name.rpartition(".")[2]], headers=_HEADERS)

    return endpoint
