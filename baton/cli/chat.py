"""`baton chat`: a conversation in the terminal."""

import contextlib
import io
import itertools
import re
import sys
from collections.abc import Iterator
from typing import cast

import httpx
from httpx_sse import connect_sse

from baton.cli.client import RouterError, check, connect
from baton.config import ChatSettings
from common_engine.support.errors import StartupError

Message = dict[str, str]


def chat(settings: ChatSettings) -> None:
    _require_utf8(settings.quick or "", "--quick")
    _require_utf8(settings.system_prompt or "", "--system-prompt")
    # Input that does not decode must reach `_require_utf8`, and output must print even if the terminal lacks a glyph.
    cast(io.TextIOWrapper, sys.stdin).reconfigure(errors="surrogateescape")
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    history = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
    with connect(settings) as client:
        check(client.get("/v1/models"))
        if settings.quick is not None:
            _stream_completion(client, settings, [*history, {"role": "user", "content": settings.quick}])
            return
        for text in _read_user_messages():
            messages = [*history, {"role": "user", "content": text}]
            try:
                completion = _stream_completion(client, settings, messages)
            except (RouterError, httpx.TransportError) as error:
                print(error, file=sys.stderr)
            else:
                history = [*messages, {"role": "assistant", "content": completion}]


def _read_user_messages() -> Iterator[str]:
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (Importing it gives `input` line editing.)
        print("Ctrl-C stops a response, and Ctrl-D exits.")
    with contextlib.suppress(EOFError):
        for line_number in itertools.count(1):
            line = input("> " if is_interactive else "")
            _require_utf8(line, f"Line {line_number} of the input")
            if text := line.removeprefix("\ufeff").strip():
                yield text


def _require_utf8(text: str, source: str) -> None:
    """Python keeps each byte that it could not decode as a lone surrogate. Zero bytes are a sign of UTF-16."""
    if re.search("[\0\udc80-\udcff]", text):
        encoding = "UTF-16" if "\0" in text else "Windows-1252"
        raise StartupError(
            f"{source} is not UTF-8 text. If it is {encoding}, convert it with `iconv -f {encoding} -t UTF-8`."
        )


def _stream_completion(client: httpx.Client, settings: ChatSettings, messages: list[Message]) -> str:
    """Prints the completion as it arrives, and returns it. After Ctrl-C, it returns the part that had arrived."""
    body = {
        "model": settings.model_name,
        "messages": messages,
        "stream": True,
        "temperature": settings.temperature,
        "max_tokens": settings.max_tokens,
    }
    completion = ""
    with contextlib.suppress(KeyboardInterrupt), connect_sse(client, "POST", "/v1/chat/completions", json=body) as sse:
        check(sse.response)
        for event in sse.iter_sse():
            if event.data == "[DONE]":
                continue
            chunk = event.json()
            if "error" in chunk:
                raise RouterError(chunk["error"]["message"])
            text = chunk["choices"][0]["delta"].get("content") or ""
            completion += text
            print(text, end="", flush=True)
    print()
    return completion
