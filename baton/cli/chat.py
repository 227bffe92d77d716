"""`baton chat`: a conversation in the terminal."""

import contextlib
import io
import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import cast

import httpx

from baton.cli.client import RouterError, check, connect
from baton.config import ChatSettings
from common_engine.support.errors import StartupError


def chat(settings: ChatSettings) -> None:
    _check_encoding(settings.quick or "", "--quick")
    _check_encoding(settings.system_prompt or "", "--system-prompt")
    # Bytes that do not decode reach `_check_encoding`, and an answer prints even where the terminal lacks a character.
    cast(io.TextIOWrapper, sys.stdin).reconfigure(errors="surrogateescape")
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    history = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
    with connect(settings) as client:
        check(client.get("/v1/models"))
        if settings.quick is not None:
            _answer(client, settings, [*history, {"role": "user", "content": settings.quick}])
            return
        for question in _questions():
            asked = [*history, {"role": "user", "content": question}]
            try:
                history = [*asked, {"role": "assistant", "content": _answer(client, settings, asked)}]
            except (RouterError, httpx.TransportError) as error:
                print(error, file=sys.stderr)


def _questions() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing)
        print("Ctrl-C cuts an answer short, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        for number in itertools.count(1):
            line = input("> " if interactive else "")
            _check_encoding(line, f"Line {number} of the input")
            if question := line.removeprefix("\ufeff").strip():
                yield question


def _check_encoding(text: str, source: str) -> None:
    """Python keeps each byte that it could not decode as a lone surrogate. Zero bytes are a sign of UTF-16."""
    if re.search("[\0\udc80-\udcff]", text):
        likely = "UTF-16" if "\0" in text else "Windows-1252"
        raise StartupError(
            f"{source} is not UTF-8 text. If it is {likely}, convert it with `iconv -f {likely} -t UTF-8`."
        )


def _answer(client: httpx.Client, settings: ChatSettings, messages: list[dict[str, str]]) -> str:
    body = {
        "messages": messages,
        "stream": True,
        "temperature": settings.temperature,
        "max_tokens": settings.max_tokens,
    }
    answer = ""
    with contextlib.suppress(KeyboardInterrupt), client.stream("POST", "/v1/chat/completions", json=body) as response:
        check(response)
        for line in _lines(response):
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise RouterError(event["error"]["message"])
                text = event["choices"][0]["delta"].get("content") or ""
                answer += text
                print(text, end="", flush=True)
    print()
    return answer


def _lines(response: httpx.Response) -> Iterator[bytes]:
    # httpx's own `iter_lines` also splits at U+2028 and the like, which a JSON string may hold.
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from lines
