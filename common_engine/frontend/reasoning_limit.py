"""Restates a request's `thinking_token_budget` in token ids, since a node has no tokeniser."""

from common_engine.frontend.output.parser import OutputStructure
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.frontend.tools.markup import tags
from common_engine.protocol.params import ReasoningLimit, SamplingParams
from common_engine.support.errors import RequestError

_SPACES = (" ", "\n", "\n\n")


def find_reasoning_limit(
    params: SamplingParams, structure: OutputStructure, tokenizer: Tokenizer
) -> ReasoningLimit | None:
    """Returns None if the request has no budget, if its output cannot exceed it, or if the model does not reason."""
    budget = params.thinking_token_budget
    if budget is None or budget == -1:
        return None
    if not structure.is_chat:
        raise RequestError("thinking_token_budget needs a chat, and not a plain prompt.", "thinking_token_budget")
    ends_within_budget = params.max_tokens is not None and params.max_tokens <= budget
    if structure.reasoning == "over" or ends_within_budget:
        return None
    if marker := find_spelt_marker(structure, tokenizer):
        if structure.reasoning == "tolerated":
            return None
        raise RequestError(
            f"This model's reasoning cannot have a budget, because its marker {marker!r} is not an added token.",
            "thinking_token_budget",
        )
    start_marker = "" if structure.reasoning == "open" else structure.format.reasoning_start
    return ReasoningLimit(
        max_tokens=budget,
        space_token_ids=[token for text in _SPACES for token in tokenizer.encode(text, add_special_tokens=False)],
        start_token_ids=_marker_token_ids(start_marker, tokenizer),
        end_token_ids=_marker_token_ids(structure.format.reasoning_end, tokenizer),
        tool_call_token_ids=_marker_token_ids(structure.trigger_in_reasoning, tokenizer)[:1],
    )


def find_spelt_marker(structure: OutputStructure, tokenizer: Tokenizer) -> str | None:
    """Returns a marker of the reasoning that a node cannot recognise, because it is spelt in ordinary tokens."""
    markers = (structure.format.reasoning_start, structure.format.reasoning_end)
    return next((marker for marker in markers if not _marker_token_ids(marker, tokenizer)), None)


def _marker_token_ids(marker: str, tokenizer: Tokenizer) -> list[int]:
    """Returns no ids unless the marker begins with an added token. A model could spell any other in many ways."""
    first_tag = next(iter(tags(marker)), marker)
    first_token_id = tokenizer.added_id(first_tag)
    if first_token_id is None or not marker.startswith(first_tag):
        return []
    token_ids = tokenizer.encode(marker, add_special_tokens=False)
    # A SentencePiece tokeniser may put a space in front.
    return token_ids[token_ids.index(first_token_id) :]
