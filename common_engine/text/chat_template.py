"""Renders a conversation as transformers' `apply_chat_template` does, in Jinja's sandbox."""

import io
import json
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from common_engine.checkpoint import Checkpoint
from common_engine.errors import RequestError, StartupError, first_line

MAX_PROMPT_CHARACTERS = 32 << 20


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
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

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        text = io.StringIO(newline="")
        try:
            for part in self._template.generate({**variables, "messages": messages}):
                if text.tell() + len(part) > MAX_PROMPT_CHARACTERS:
                    _refuse(f"the prompt is above the limit of {MAX_PROMPT_CHARACTERS} characters")
                text.write(part)
            return text.getvalue()
        except Exception as error:
            raise RequestError(
                f"The model's chat template refused the messages: {first_line(error)[:300]}", "messages"
            ) from None


def template_sources(checkpoint: Checkpoint, override: str | None) -> dict[str, str]:
    """By name. A model has a `default` template or none, and may have another for `tool_use`."""
    if override is not None:
        is_inline = "{{" in override or "{%" in override
        return {"default": override if is_inline else _read(Path(override).expanduser())}
    if (file := checkpoint.folder / "chat_template.jinja").is_file():
        others = (checkpoint.folder / "additional_chat_templates").glob("*.jinja")
        return {"default": _read(file)} | {other.stem: _read(other) for other in others}
    listed = checkpoint.json("tokenizer_config.json").get("chat_template") or []
    return {"default": listed} if isinstance(listed, str) else {entry["name"]: entry["template"] for entry in listed}


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        source = data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8"
        raise StartupError(f"Cannot read the chat template {path}: {reason}. Check --chat-template.") from None
    if "messages" not in source:
        raise StartupError(f"The chat template {path} makes no use of `messages`. Check --chat-template.")
    return source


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
