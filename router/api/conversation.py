"""How the requests of one conversation are recognised, so that one version of a model serves them all."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from common_engine.support.digests import digest_of

VERSION_TAG_LENGTH = 8


class Conversation(NamedTuple):
    key: str = ""  # It is the same for every turn. It is empty for a request that stands alone.
    has_earlier_turns: bool = False
    version_tag: str = ""  # The request continues a response whose id ends with this.

    @classmethod
    def of_messages(cls, messages: Sequence[Mapping[str, Any]], client_ids: Sequence[object]) -> "Conversation":
        """The key has the first user message, since a system prompt is often shared, or changes with the date."""
        opening = next((message.get("content") for message in messages if message.get("role") == "user"), None)
        if isinstance(opening, list):
            # Clients move cache marks among the parts from turn to turn, so only the text counts.
            opening = "".join(str(part.get("text", "")) if isinstance(part, dict) else str(part) for part in opening)
        has_earlier_turns = any(message.get("role") == "assistant" for message in messages)
        return cls(digest_of([opening, *client_ids]), has_earlier_turns)


def version_tag(version: str) -> str:
    """A response's id ends with this, so that its conversation keeps its version for as long as it is stored."""
    return digest_of(version)[:VERSION_TAG_LENGTH]
