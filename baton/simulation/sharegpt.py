"""Reads ShareGPT's conversations, which have real text but no arrival times and no token counts."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from baton.simulation.trace_files import Record, is_json, json_records
from common_engine.support.errors import StartupError

_MESSAGES_KEYS = ("conversations", "conversation", "messages")
_USER_ROLES = ("human", "user")
_NUM_SNIFFED_CHARACTERS = 1 << 16


class FirstTurn(NamedTuple):
    prompt: str
    completion: str


def holds_conversations(text: str) -> bool:
    beginning = text[:_NUM_SNIFFED_CHARACTERS]
    return is_json(beginning) and bool(re.search(rf'"({"|".join(_MESSAGES_KEYS)})"\s*:\s*\[', beginning))


def parse_first_turns(path: Path, text: str, num_conversations: int) -> list[FirstTurn]:
    """Returns the first user message that has a response, with that response, from each of the first conversations."""
    turns = filter(None, map(_first_turn, json_records(path, text)))
    found = list(itertools.islice(turns, num_conversations))
    if len(found) < 2:
        raise StartupError(f"{path} has fewer than two conversations in which a user's message is answered.")
    return found


def _first_turn(record: Record) -> FirstTurn | None:
    for (role, prompt), (next_role, completion) in itertools.pairwise(_messages(record)):
        is_response = next_role not in _USER_ROLES and next_role != "system"
        if role in _USER_ROLES and is_response and prompt.strip() and completion.strip():
            return FirstTurn(prompt, completion)
    return None


def _messages(record: Record) -> Iterator[tuple[str, str]]:
    """Yields each message's role and text."""
    messages: Any = next((record.fields[key] for key in _MESSAGES_KEYS if key in record.fields), None)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise StartupError(f"{record.location}: it has no `conversations` list of objects with `from` and `value`.")
    for message in messages:
        role = message.get("from", message.get("role"))
        text = message.get("value", message.get("content"))
        # Scraped text can hold half of a surrogate pair, which no server takes.
        valid_text = text.encode(errors="replace").decode() if isinstance(text, str) else ""
        yield str(role).strip().lower(), valid_text
