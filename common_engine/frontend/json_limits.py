"""Bounds on the free-form JSON in a request: schemas, tool definitions and template variables."""

import json
from typing import Any

from common_engine.support.errors import RequestError, first_line

MAX_SCHEMA_CHARACTERS = 256 << 10
MAX_NESTING = 100


def checked_json(value: Any, where: str, limit: int = MAX_SCHEMA_CHARACTERS) -> str:
    """Returns the value as JSON text, having checked its size and depth. `where` names its field in an error."""
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False)
        text.encode()
    except RecursionError:
        raise _too_deep(where) from None
    except (TypeError, ValueError) as error:
        raise RequestError(f"{where} is not plain JSON: {first_line(error)}.", where) from None
    check_size(text, where, limit)
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return text
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise _too_deep(where)


def check_size(text: str, where: str, limit: int = MAX_SCHEMA_CHARACTERS) -> None:
    if len(text) > limit:
        raise RequestError(f"{where} is above the limit of {limit} characters.", where)


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep(where) from None
    except ValueError as error:
        raise RequestError(f"{where} is not valid JSON: {first_line(error)}.", where) from None


def _too_deep(where: str) -> RequestError:
    return RequestError(f"{where} is nested deeper than the limit of {MAX_NESTING} levels.", where)
