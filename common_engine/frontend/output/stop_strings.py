"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """The match that ends first wins, so neither the list's order nor the tokens' boundaries matter."""

    def __init__(self, stops: Sequence[str], *, keep_match: bool = False) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""

    def scan(self, new: str, *, armed: bool = True) -> tuple[str, str | None]:
        """The text that is safe to send, and the stop string that ends it, if any."""
        if not self._stops:
            return new, None
        text = self._held + new
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        matches = [(start + len(stop), start, stop) for start, stop in starts if start >= 0] if armed else []
        if matches:
            end, start, stop = min(matches)
            self._held = ""
            return text[: end if self._keep_match else start], stop
        safe = next(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in self._stops))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held
