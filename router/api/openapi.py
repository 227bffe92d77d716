"""Baton's own OpenAPI description. Routes parse their bodies off the event loop, so FastAPI does not know them."""

import importlib.metadata
from collections.abc import Mapping

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from router.api.bodies import Body
from router.api.endpoint import Json


def describe_api(app: FastAPI, bodies: Mapping[str, type[Body]]) -> Json:
    description = get_openapi(title=app.title, version=importlib.metadata.version("baton"), routes=app.routes)
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies.values()], ref_template="#/components/schemas/{model}"
    )
    description.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    for path, body in bodies.items():
        content = {"application/json": {"schema": references[body, "validation"]}}
        description["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return description
