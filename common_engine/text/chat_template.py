"""Renders a conversation as transformers' `apply_chat_template` does, in Jinja's sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from common_engine.checkpoint import Checkpoint
from common_engine.errors import RequestError, StartupError, first_line


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        try:
            self._template = environment.from_string(
                source, {**helpers, **named_tokens, "tools": None, "documents": None}
            )
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"The chat template has an error on line {error.lineno}: {error.message}") from None

    @classmethod
    def of(cls, checkpoint: Checkpoint, named_tokens: Mapping[str, str]) -> "ChatTemplate | None":
        file = checkpoint.folder / "chat_template.jinja"
        source = (
            file.read_text("utf-8") if file.is_file() else checkpoint.json("tokenizer_config.json").get("chat_template")
        )
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        return cls(source, named_tokens) if source else None

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, "messages": messages})
        except Exception as error:
            raise RequestError(
                f"The model's chat template refused the messages: {first_line(error)}", "messages"
            ) from None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks an answer for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
