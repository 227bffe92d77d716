"""Items for the GPU report's runner, which behave as real ones can."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_report.item import Skipped

_SLEEPER = [sys.executable, "-c", "import time; time.sleep(60)"]


def works(seconds=0):
    start = time.monotonic()
    time.sleep(seconds)
    yield {"pid": os.getpid(), "start": start, "end": time.monotonic()}


def crashes():
    yield {"child": subprocess.Popen(_SLEEPER).pid}
    os.kill(os.getpid(), signal.SIGKILL)


def hangs():
    yield {"child": subprocess.Popen(_SLEEPER, start_new_session=True).pid}
    time.sleep(60)


def raises():
    raise ValueError(f"cannot read {Path.home() / 'notes'}")


def falls_back():
    print("WARNING The kernel torch.addmm is refused for bfloat16 weights, as it failed.")
    yield {"step_ms": 1}


def skips():
    raise Skipped("this needs two GPUs")
