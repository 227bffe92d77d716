"""The router's routes."""

import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from common_engine.support.errors import RequestError
from router.api.bodies import Body
from router.api.chat import ChatBody, prepare_chat
from router.api.completions import CompletionBody, prepare_completion
from router.api.endpoint import Endpoint, Json
from router.api.openapi import describe_api
from router.api.responses import ResponsesBody, prepare_response
from router.api.tokens import DetokenizeBody, TokenizeBody, detokenize, tokenize
from router.http.access import Access
from router.http.generation_handler import GenerationHandler
from router.http.post import Conversion, Converter
from router.http.responses import error_response, json_response
from router.services import Services

_GENERATING: dict[str, tuple[type[Body], Endpoint]] = {
    "/v1/chat/completions": (ChatBody, prepare_chat),
    "/v1/completions": (CompletionBody, prepare_completion),
    "/v1/responses": (ResponsesBody, prepare_response),
}
_CONVERTING: dict[str, tuple[type[Body], Converter]] = {
    "/tokenize": (TokenizeBody, tokenize),
    "/detokenize": (DetokenizeBody, detokenize),
}


def create_app(services: Services) -> FastAPI:
    app = FastAPI(title="Baton", docs_url=None, redoc_url=None, openapi_url=None, redirect_slashes=False)
    app.add_middleware(
        Access,
        api_keys=services.settings.api_key or [],
        metrics=services.metrics,
        pacer=services.pacer,
        abandonment=services.abandonment,
    )
    for path, (_, endpoint) in _GENERATING.items():
        _add_generating_route(app, services, path, endpoint)
    for path, (_, converter) in _CONVERTING.items():
        _add_converting_route(app, services, path, converter)
    _add_model_routes(app, services)
    _add_operator_routes(app, services)
    description = describe_api(app, {path: body for path, (body, _) in (_GENERATING | _CONVERTING).items()})

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(description)

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        request.state.visit.note_refusal(error)
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return error_response(RequestError(message, status=error.status_code), dict(error.headers or {}))

    return app


def _add_generating_route(app: FastAPI, services: Services, path: str, endpoint: Endpoint) -> None:
    @app.post(path)
    async def generate(request: Request) -> Response:
        return GenerationHandler(services, endpoint, request)


def _add_converting_route(app: FastAPI, services: Services, path: str, converter: Converter) -> None:
    @app.post(path)
    async def convert(request: Request) -> Response:
        return Conversion(services, converter, request)


def _add_model_routes(app: FastAPI, services: Services) -> None:
    created = int(time.time())

    def card(name: str) -> Json:
        identity = {"id": name, "object": "model", "created": created, "owned_by": "baton"}
        parent = None if name in services.model.names else services.model.name
        return identity | {"root": services.settings.model, "parent": parent, "max_model_len": services.cluster.context}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in services.model.all_names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        services.model.adapter_for(name)
        return json_response(card(name or services.model.name))


def _add_operator_routes(app: FastAPI, services: Services) -> None:
    @app.get("/livez")
    @app.head("/livez", include_in_schema=False)
    async def livez() -> Response:
        return json_response({"status": "ok"})

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        services.cluster.limits()  # refuses with 503
        return json_response({"status": "ok"})

    @app.get("/readyz")
    @app.head("/readyz", include_in_schema=False)
    async def readyz() -> Response:
        services.cluster.check_ready()  # refuses with 503
        return json_response({"status": "ok"})

    @app.get("/cluster")
    async def cluster() -> Response:
        await services.cluster.refresh()
        nodes = [node.describe() for node in services.cluster.roster.answering]
        return json_response({"name": services.settings.cluster_name, "model": services.model.name, "nodes": nodes})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(services.metrics.render(), media_type=CONTENT_TYPE_LATEST)
