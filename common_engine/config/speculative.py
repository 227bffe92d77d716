"""Speculative decoding."""

from dataclasses import dataclass
from typing import Literal

from common_engine.config.fields import Settings, setting
from common_engine.support.errors import StartupError

MAX_SPECULATIVE_TOKENS = 31
_DEFAULT_NUM_SPECULATIVE_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class SpeculativeSettings(Settings):
    speculative: Literal["ngram", "draft", "mtp", "eagle", "eagle3", "medusa"] | None = setting(
        None, "The speculative decoding method. It never changes the output, and is used only while it saves time."
    )
    speculative_model: str | None = setting(
        None, "The draft model, or the EAGLE or Medusa heads: a folder, or a Hugging Face name[@revision]."
    )
    num_speculative_tokens: int | None = setting(
        None,
        f"The maximum number of draft tokens per sequence and step, up to {MAX_SPECULATIVE_TOKENS}. "
        f"The default is {_DEFAULT_NUM_SPECULATIVE_TOKENS}.",
        minimum=1,
        maximum=MAX_SPECULATIVE_TOKENS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        needs_model = self.speculative not in (None, "ngram", "mtp")
        if needs_model and not self.speculative_model:
            raise StartupError(f"--speculative {self.speculative} needs --speculative-model.")
        if not needs_model and self.speculative_model is not None:
            raise StartupError("--speculative-model needs --speculative draft, eagle, eagle3 or medusa.")
        if self.num_speculative_tokens and not self.speculative:
            raise StartupError("--num-speculative-tokens needs --speculative.")

    @property
    def has_drafter_weights(self) -> bool:
        return self.speculative not in (None, "ngram")

    @property
    def num_lookahead_tokens(self) -> int:
        """The maximum number of draft tokens that a sequence can have in a step."""
        if not self.speculative:
            return 0
        return self.num_speculative_tokens or _DEFAULT_NUM_SPECULATIVE_TOKENS
