"""A cluster token in a file, which may change while the cluster runs."""

import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path

from common_engine.support.errors import StartupError

_REREAD_SECONDS = 1.0
# Kubernetes takes a minute or two to update a mounted Secret, and each machine has its own moment.
_OVERLAP_SECONDS = 300.0


class TokenFile:
    """A `ClusterToken`. The token that was replaced still counts for a while."""

    def __init__(self, path: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._path, self._clock = path, clock
        self._current = self._read()
        self._read_at = clock()
        self._earlier: dict[str, float] = {}  # with the times when they lapse

    def __call__(self) -> str:
        if (now := self._clock()) - self._read_at >= _REREAD_SECONDS:
            self._read_at = now
            with contextlib.suppress(StartupError):  # a file in mid-change
                if (token := self._read()) != self._current:
                    self._earlier[self._current], self._current = now + _OVERLAP_SECONDS, token
            self._earlier = {token: lapses for token, lapses in self._earlier.items() if lapses > now}
        return " ".join([self._current, *self._earlier])

    def _read(self) -> str:
        try:
            token = self._path.read_text("utf-8-sig", "replace").strip()
        except OSError as error:
            raise StartupError(f"Cannot read {self._path}: {error.strerror}. Check --cluster-token-file.") from None
        if not re.fullmatch(r"[!-~]+", token):
            raise StartupError(f"{self._path} must hold one token of printable ASCII with no spaces.")
        return token
