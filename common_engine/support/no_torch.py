"""Lets a process use transformers' configs, tokenisers and templates without loading torch."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from common_engine.support.errors import StartupError

T = TypeVar("T")


def hide_torch() -> None:
    """Makes torch look uninstalled to this process. Call it before transformers is imported.

    transformers imports torch whenever it can, which costs seconds and over 200 MB.
    """
    sys.modules["torch"] = None  # type: ignore[assignment]
    # Otherwise transformers warns that it cannot run models.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def call_with_torch(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function that imports torch. If torch is hidden here, a short-lived process makes the call."""
    is_hidden = "torch" in sys.modules and sys.modules["torch"] is None
    if not is_hidden:
        return function(*arguments)
    call = pickle.dumps((function, arguments))
    # multiprocessing would leave a resource tracker running beside a router, which otherwise needs none.
    process = subprocess.run([sys.executable, "-P", "-m", __name__], input=call, stdout=subprocess.PIPE)
    if process.returncode:
        raise StartupError(f"The process that loads torch exited with status {process.returncode}. Check the install.")
    outcome: T | StartupError | ValueError = pickle.loads(process.stdout)
    if isinstance(outcome, StartupError | ValueError):
        raise outcome
    return outcome


def _run_pickled_call() -> None:
    # Whatever the function prints goes to standard error, so that it cannot corrupt the reply.
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as reply:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            outcome = function(*arguments)
        except (StartupError, ValueError) as error:
            outcome = error
        pickle.dump(outcome, reply)


if __name__ == "__main__":
    _run_pickled_call()
