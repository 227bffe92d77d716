"""Reads ShareGPT's conversations, which have real text but no arrival times and no token counts."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from baton.simulation.trace_files import Record, is_json, json_records, read_text
from common_engine.support.errors import StartupError

_TURNS_KEYS = ("conversations", "conversation", "messages")
_USERS = ("human", "user")
_SNIFFED_BYTES = 1 << 16


class FirstTurn(NamedTuple):
    prompt: str
    completion: str


def holds_conversations(path: Path) -> bool:
    # A pipe can be read only once, so it is taken for a trace.
    beginning = read_text(path, _SNIFFED_BYTES) if path.is_file() else ""
    return is_json(beginning) and bool(re.search(rf'"({"|".join(_TURNS_KEYS)})"\s*:\s*\[', beginning))


def read_first_turns(path: Path, count: int) -> list[FirstTurn]:
    """From each of the first conversations, the first user message that was answered, and that answer."""
    turns = filter(None, map(_first_turn, json_records(path, read_text(path))))
    found = list(itertools.islice(turns, count))
    if len(found) < 2:
        raise StartupError(f"{path} has fewer than two conversations in which a user's message is answered.")
    return found


def _first_turn(record: Record) -> FirstTurn | None:
    for (asker, prompt), (answerer, completion) in itertools.pairwise(_messages(record)):
        if asker in _USERS and answerer not in (*_USERS, "system") and prompt.strip() and completion.strip():
            return FirstTurn(prompt, completion)
    return None


def _messages(record: Record) -> Iterator[tuple[str, str]]:
    """Each message's role and text."""
    messages: Any = next((record.fields[key] for key in _TURNS_KEYS if key in record.fields), None)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise StartupError(f"{record.where}: it has no `conversations` list of objects with `from` and `value`.")
    for message in messages:
        role = message.get("from", message.get("role"))
        text = message.get("value", message.get("content"))
        # Scraped text can hold half of a surrogate pair, which no server takes.
        yield str(role).strip().lower(), text.encode(errors="replace").decode() if isinstance(text, str) else ""
