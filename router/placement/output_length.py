"""Guesses how long an answer will be."""

_FIRST_GUESS = 256
_MEMORY = 100  # answers


class OutputLengthEstimator:
    """The mean of the latest answers, since `max_tokens` is mostly far above what is written."""

    def __init__(self) -> None:
        self._mean = float(_FIRST_GUESS)
        self._seen = 1

    def expect(self, at_least: int, at_most: int) -> float:
        return min(max(self._mean, at_least), at_most)

    def learn(self, tokens: int) -> None:
        self._seen = min(self._seen + 1, _MEMORY)
        self._mean += (tokens - self._mean) / self._seen
