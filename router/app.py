"""The router's routes."""

import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from common_engine.errors import RequestError
from router.api.chat import prepare_chat
from router.api.completions import prepare_completion
from router.api.endpoint import Json
from router.exchange import Exchange, Services, error_response, json_response


def create_app(services: Services) -> FastAPI:
    app = FastAPI(title="Baton", docs_url=None, redoc_url=None, openapi_url=None, redirect_slashes=False)
    _add_openai_routes(app, services)
    _add_operator_routes(app, services)

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        refusal = RequestError(
            f"{error.detail}: {request.method} {request.scope['path'][:200]}", status=error.status_code
        )
        return error_response(refusal, dict(error.headers or {}))

    return app


def _add_openai_routes(app: FastAPI, services: Services) -> None:
    created = int(time.time())

    def model_card() -> Json:
        context = max((node.limits.context for node in services.cluster.ready("decode")), default=None)
        identity = {"id": services.model.name, "object": "model", "created": created, "owned_by": "baton"}
        return identity | {"root": services.settings.model, "max_model_len": context}

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return Exchange(services, prepare_completion, request)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return Exchange(services, prepare_chat, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        services.model.check_name(name)
        return json_response(model_card())


def _add_operator_routes(app: FastAPI, services: Services) -> None:
    @app.get("/livez")
    async def livez() -> Response:
        return json_response({"status": "ok"})

    @app.get("/health")
    @app.get("/readyz")
    async def health() -> Response:
        services.cluster.limits()  # refuses with 503 just when a request would get it
        return json_response({"status": "ok"})

    @app.get("/cluster")
    async def cluster() -> Response:
        await services.cluster.refresh()
        nodes = [node.describe() for node in services.cluster.nodes]
        return json_response({"name": services.settings.cluster_name, "model": services.model.name, "nodes": nodes})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(services.metrics.render(), media_type=CONTENT_TYPE_LATEST)
