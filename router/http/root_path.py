"""Serves every route below `--root-path` too, so that a proxy may forward that prefix or strip it."""

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RootPathMiddleware:
    def __init__(self, app: ASGIApp, *, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path == self._root_path:
            # The console's links are relative, and so need the slash.
            await RedirectResponse(f"{path}/")(scope, receive, send)
            return
        if path.startswith(f"{self._root_path}/"):
            scope["path"] = path.removeprefix(self._root_path)
        await self._app(scope, receive, send)
