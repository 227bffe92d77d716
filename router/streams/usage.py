"""A request's token counts."""

from dataclasses import dataclass

from common_engine.frontend.output.choice import ChoiceDelta


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0

    def count(self, piece: ChoiceDelta) -> None:
        self.completion_tokens += 1
        self.reasoning_tokens += piece.is_reasoning
        if piece.token.choice == 0:
            self.cached_tokens += piece.token.cached_tokens
