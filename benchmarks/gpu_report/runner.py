"""Runs each item in a process of its own, so that a crash, a hang or a sticky CUDA error loses nothing else."""

import contextlib
import faulthandler
import json
import math
import multiprocessing
import multiprocessing.connection
import os
import pkgutil
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import NoReturn

import psutil

from benchmarks.gpu_report.item import Failed, Item, Result, Skipped
from benchmarks.gpu_report.privacy import scrub

# Importing these is most of a short item's time. None of them starts CUDA, which a fork could then not use.
_PRELOADED = [
    "torch",
    "triton",
    "pytest",
    "hypothesis",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
]
# A dump of the stacks ends with many such lines, which would push the place of a crash out of the log's tail.
_NOISE = re.compile(r'^(  File ".*/(_pytest|pluggy|multiprocessing)/.*", line \d+ in |Extension modules: ).*\n', re.M)
# After this warning an engine goes on with another kernel, whose times must not pass for those of the default.
_REFUSED_KERNEL = re.compile(r"The kernel .* is refused .*")
_MAX_LOG_CHARACTERS = 8000
_MAX_REASON_CHARACTERS = 300
_EXIT_SECONDS = 5


def process_context(*, cold_starts: bool) -> BaseContext:
    context = multiprocessing.get_context("spawn" if cold_starts else "forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


class Runner:
    def __init__(self, context: BaseContext, deadline: float = math.inf) -> None:
        """`deadline` is the reading of `time.monotonic` at which every item is stopped."""
        self._context = context
        self._deadline = deadline

    def run(self, items: Iterable[Item], jobs: int = 1) -> Iterator[tuple[Item, Result]]:
        """Yields each item as it ends. One that the deadline stops is `pending`, and one that never starts is left out.

        Closing the generator stops those that are running.
        """
        waiting = list(items)
        running: list[_Process] = []
        is_first = True
        try:
            while waiting or running:
                while waiting and _has_room(waiting[0], [process.item for process in running], jobs):
                    item = waiting.pop(0)
                    # The first item starts however long it may take, or a short time limit would never allow it.
                    if time.monotonic() + (0 if is_first else item.expected_seconds) < self._deadline:
                        running.append(_Process(self._context, item))
                        is_first = False
                if not running:
                    break
                next_stop = min(self._deadline, *(process.stop_time for process in running))
                ended = multiprocessing.connection.wait(
                    [process.sentinel for process in running], max(next_stop - time.monotonic(), 0)
                )
                for process in list(running):
                    has_ended = process.sentinel in ended
                    if has_ended or time.monotonic() >= min(process.stop_time, self._deadline):
                        running.remove(process)
                        yield process.item, process.finish(has_ended=has_ended)
        finally:
            for process in running:
                process.finish(has_ended=False)


def _has_room(item: Item, running: list[Item], jobs: int) -> bool:
    return len(running) < jobs and all(item.group and other.group == item.group for other in running)


class _Process:
    """An item's process leaves its log, its rows and its status as files, which outlast a crash."""

    def __init__(self, context: BaseContext, item: Item) -> None:
        self.item = item
        self._folder = Path(tempfile.mkdtemp(prefix="baton-item-"))
        self._process = context.Process(target=_run_item, args=(item, self._folder))
        self._process.start()
        self._start_time = time.monotonic()
        self.stop_time = self._start_time + item.timeout
        self.sentinel = self._process.sentinel

    def finish(self, *, has_ended: bool) -> Result:
        """Ends the process and all that it started."""
        if has_ended:
            self._process.join(_EXIT_SECONDS)
        exit_code = self._process.exitcode
        now = time.monotonic()
        self._kill()
        result = Result(seconds=round(now - self._start_time, 1))
        if status := self._read("status"):
            result.status, result.reason = json.loads(status)
        elif exit_code is not None:
            cause = signal.strsignal(-exit_code) if exit_code < 0 else f"status {exit_code}"
            result.status, result.reason = "failed", f"The process ended early ({cause})."
        elif now >= self.stop_time:
            result.status, result.reason = "failed", f"It did not end within {self.item.timeout:.0f} s."
        if result.status == "passed" and (refusal := _REFUSED_KERNEL.search(self._read("log"))):
            result.status, result.reason = "failed", refusal[0]
        # A line that a crash cut short has no line break.
        result.rows = [json.loads(line) for line in self._read("rows").split("\n")[:-1]]
        result.reason = scrub(result.reason)[:_MAX_REASON_CHARACTERS]
        if result.status in ("failed", "pending"):
            result.log = scrub(_NOISE.sub("", self._read("log")))[-_MAX_LOG_CHARACTERS:]
        shutil.rmtree(self._folder, ignore_errors=True)
        return result

    def _kill(self) -> None:
        descendants = []
        if self._process.is_alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
            self._process.kill()
        # The group has those whose parent has died, and the descendants include those with groups of their own.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        # The next item needs the GPU's memory that they hold.
        self._process.join(_EXIT_SECONDS)
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(map(_is_alive, descendants)) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _read(self, name: str) -> str:
        path = self._folder / name
        return path.read_text(errors="replace") if path.exists() else ""


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _run_item(item: Item, folder: Path) -> NoReturn:
    os.setpgid(0, 0)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with (folder / "log").open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    # These put the stacks of a crash or a hang in the log.
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.98 * item.timeout)
    status = ("passed", "")
    try:
        with (folder / "rows").open("w") as rows:
            for row in pkgutil.resolve_name(item.function)(**item.arguments):
                print(json.dumps(row), file=rows, flush=True)
    except Skipped as reason:
        status = ("skipped", str(reason))
    except Failed as reason:
        status = ("failed", str(reason))
    except Exception as error:
        traceback.print_exc()
        status = ("failed", f"{type(error).__name__}: {error}")
    sys.stdout.flush()
    (folder / "status.new").write_text(json.dumps(status))
    (folder / "status.new").rename(folder / "status")
    # The interpreter's own shutdown would wait for threads that may be stuck on the GPU.
    os._exit(0)


def _die_with_parent() -> None:
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)
