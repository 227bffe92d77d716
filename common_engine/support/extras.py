"""Checks that an optional group of dependencies is installed."""

import importlib.util

from common_engine.support.errors import StartupError

_MODULES = {"audio": ("av",), "vision": ("PIL",)}


def require_extra(extra: str, purpose: str) -> None:
    """`purpose` completes the sentence "... needs Baton's extra"."""
    if not all(map(importlib.util.find_spec, _MODULES[extra])):
        raise StartupError(f"{purpose} needs Baton's {extra} extra. Install it: pip install '.[{extra}]'.")
