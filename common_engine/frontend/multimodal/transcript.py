"""What was said in a recording. Times are in seconds from its start."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

SpeechTask = Literal["transcribe", "translate"]


class Segment(NamedTuple):
    start: float
    end: float
    text: str  # It starts with a space, in a language that has spaces.
    token_ids: list[int]
    mean_logprob: float
    window_start: float
    temperature: float


@dataclass
class Transcript:
    segments: list[Segment] = field(default_factory=list)
    duration: float = 0
    language_name: str = ""  # of the speech

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()
