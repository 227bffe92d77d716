"""Lets a process use transformers' configs, tokenisers and templates without loading torch."""

import os
import sys


def hide_torch() -> None:
    """Makes torch look uninstalled to this process. Call it before transformers is imported.

    transformers imports torch whenever it can, which costs seconds and over 200 MB.
    """
    sys.modules["torch"] = None  # type: ignore[assignment]
    # Otherwise transformers warns that it cannot run models.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
