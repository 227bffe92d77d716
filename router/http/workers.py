"""Runs the work that grows with a request's size away from the event loop, within the memory budget.

Small requests are prepared in threads. A large one would hold the GIL for too long and could not be stopped, so it is
prepared in a child process with hard limits.
"""

import asyncio
import io
import itertools
import json
import pickle
import re
import sys
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from common_engine.frontend.grammar.builder import Grammar
from common_engine.frontend.grammar.checker import GrammarChecker
from common_engine.frontend.input_processor import InputProcessor
from common_engine.support.errors import RequestError
from common_engine.support.limited_process import Handler, LimitedProcess, LimitExceeded, ProcessLimits
from common_engine.support.resources import return_freed_memory
from common_engine.support.sizes import format_size
from router.fair_queue import FairSemaphore
from router.http.errors import InternalError, as_request_error, describe_failure, drop_frames
from router.http.memory import MemoryShares

T = TypeVar("T")

MAX_PREPARE_SECONDS = 60
_THREADS = 4
# Tokenising takes this much memory for each token, and a body can have a token for each byte.
_WORKING_BYTES_PER_BYTE = 450
# A chat template may print JSON with each value indented by its depth, and spaces too cost memory to tokenise.
_WORKING_BYTES_PER_INDENT = 300
# A body with more JSON strings or values than these is large, since each costs a pass through Python code.
_MAX_STRINGS_IN_THREAD = 4096
_MAX_VALUES_IN_THREAD = 32768
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_LONG_STRING = 256
# Within a tenant, work is ordered by its arrival plus this much for each byte, so small bodies pass large ones.
_SECONDS_PER_BYTE = 1e-6
# Starting a process again takes longer than this, so work whose client has left gets this long to finish.
_GRACE_SECONDS = 1.0


class _PreparingProcess:
    """The child process gets its own copy of the models' input processors once, so a pickle only refers to them."""

    def __init__(self, pickled: Mapping[InputProcessor, bytes], limits: ProcessLimits) -> None:
        self.pickled = pickled
        self.shared = _shared_objects(list(pickled))
        self.process = LimitedProcess(partial(_make_handler, list(pickled.values())), limits)


class Workers:
    def __init__(self, memory: MemoryShares) -> None:
        self._memory = memory
        # Two more threads wait for the two child processes.
        self._executor = ThreadPoolExecutor(_THREADS + 2, "worker")
        self._threads = FairSemaphore(memory.threads)
        self._limits = ProcessLimits(MAX_PREPARE_SECONDS, memory.large_requests)
        self._child = _PreparingProcess({}, self._limits)
        self._process_queue = FairSemaphore(1)
        # The models' grammar checkers share one budget, so only one of them works at a time.
        self._checker_queue = FairSemaphore(1)
        self._used_processes = weakref.WeakSet[LimitedProcess]()

    def set_input_processors(self, input_processors: Sequence[InputProcessor]) -> None:
        """These must include the one of each model that work can refer to. It blocks, and any thread may call it.

        Work that has begun keeps the earlier child process, which ends when the last of that work does.
        """
        known = self._child.pickled
        pickled = {each: known.get(each) or zlib.compress(pickle.dumps(each), level=1) for each in input_processors}
        self._child = _PreparingProcess(pickled, self._limits)
        # Pickling the tokenisers for the child processes has left several copies of them behind.
        return_freed_memory()

    def close(self) -> None:
        for process in self._used_processes:
            process.kill()
        self._executor.shutdown()

    async def in_thread(self, tenant: str, work: Callable[[], T]) -> T:
        """Runs a short piece of work that needs little memory."""
        weight = self._memory.threads // _THREADS
        await self._threads.acquire(tenant, weight)
        return await self._run(work, partial(self._threads.release, weight))

    async def prepare(self, tenant: str, body: bytes, begin: Callable[[], Callable[[], T]]) -> tuple[T, int]:
        """Returns the result of the work on this body, and about how many bytes that result holds.

        `begin` is called once a worker is free, so that it can still refuse the request. It returns the work, which
        must be picklable, as must its result.
        """
        # One thread's share always stays free for the short work of other requests.
        working_bytes = _working_bytes_in_thread(body, self._memory.threads - self._memory.threads // _THREADS)
        if working_bytes is not None:
            queue = self._threads
            weight = max(working_bytes, self._memory.threads // _THREADS)
        else:
            queue = self._process_queue
            weight = 1
        await queue.acquire(tenant, weight, delay=len(body) * _SECONDS_PER_BYTE)
        release = partial(queue.release, weight)
        try:
            work = begin()
        except BaseException:
            release()
            raise
        child = self._child
        if queue is self._threads:
            return await self._run(partial(self._call_in_thread, work, child.shared), release)
        return await self._run(partial(self._call_in_process, work, child), release, child.process)

    async def check_grammar(self, tenant: str, checker: GrammarChecker, grammar: Grammar) -> str:
        """Returns the grammar's definition. New grammars have their own queue, so a slow one holds up only those."""
        if definition := checker.known_definition(grammar):
            return definition
        await self._checker_queue.acquire(tenant, delay=len(grammar.source) * _SECONDS_PER_BYTE)
        return await self._run(partial(checker.check, grammar), self._checker_queue.release, checker.process)

    async def _run(
        self, work: Callable[[], T], release: Callable[[], None], process: LimitedProcess | None = None
    ) -> T:
        """Calls `release` once the work has really ended, which for a cancelled caller is later."""
        if process:
            self._used_processes.add(process)
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(self._executor, work)
        is_cancelled = False

        def finish(_: object) -> None:
            error = running.exception()  # Otherwise asyncio would log an error that a cancelled caller never read.
            if is_cancelled:
                drop_frames(error)
            release()

        running.add_done_callback(finish)
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            is_cancelled = True
            if process:
                loop.call_later(_GRACE_SECONDS, _kill_until_done, process, running)
            raise
        return running.result()

    def _call_in_thread(self, work: Callable[[], T], shared: Sequence[object]) -> tuple[T, int]:
        result = work()
        return result, _pickle(result, io.BytesIO(), shared)

    def _call_in_process(self, work: Callable[[], T], child: _PreparingProcess) -> tuple[T, int]:
        try:
            response = child.process.call(_dumps(work, child.shared))
        except LimitExceeded as error:
            raise self._too_large(error) from None
        result, size = _loads(response, child.shared)
        if isinstance(result, Exception):
            raise as_request_error(result)
        return result, size

    def _too_large(self, error: LimitExceeded) -> RequestError:
        if error.resource == "cpu":
            limit = f"{MAX_PREPARE_SECONDS} s"
        else:
            limit = f"{format_size(self._memory.large_requests)} (--request-memory)"
        message = f"The request is too large to parse and tokenise within the limit of {limit}. Send less at once."
        return RequestError(message, status=413, code="request_too_large")


def _kill_until_done(process: LimitedProcess, running: asyncio.Future[Any]) -> None:
    """One kill is not enough for a process that was only about to start."""
    if not running.done():
        process.kill()
        running.get_loop().call_later(_GRACE_SECONDS, _kill_until_done, process, running)


def _working_bytes_in_thread(body: bytes, available: int) -> int | None:
    """Returns the most memory that preparing this body could take, or None if it is too large for a thread."""
    working_bytes = len(body) * _WORKING_BYTES_PER_BYTE
    if working_bytes > available:
        return None
    structure, num_strings = _JSON_STRING.subn(b"", body, count=_MAX_STRINGS_IN_THREAD)
    num_values = structure.count(b",") + structure.count(b"[") + structure.count(b"{")
    if num_strings >= _MAX_STRINGS_IN_THREAD or num_values >= _MAX_VALUES_IN_THREAD:
        return None
    brackets = re.sub(rb"[^][{}]+", b"", structure)[: 2 * num_values]
    depth = max(itertools.accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0)
    working_bytes += num_values * depth * _WORKING_BYTES_PER_INDENT
    return working_bytes if working_bytes <= available else None


def _shared_objects(input_processors: Sequence[InputProcessor]) -> list[object]:
    return [*input_processors, *(processor.tokenizer for processor in input_processors)]


def _make_handler(pickled: Sequence[bytes]) -> Handler:
    return partial(_handle, _shared_objects([pickle.loads(zlib.decompress(each)) for each in pickled]))


def _handle(shared: Sequence[object], message: bytes) -> bytes:
    """Runs in the child process."""
    try:
        work, _ = _loads(message, shared)
        result = work()
    except MemoryError:
        raise
    except RequestError as error:
        return _dumps(error, shared)
    except Exception as error:
        return _dumps(InternalError(describe_failure(error)), shared)
    return _dumps(result, shared)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(file)
        self._shared_indices = {id(obj): index for index, obj in enumerate(shared)}
        self.object_bytes = 0

    def persistent_id(self, obj: object) -> int | None:
        """pickle calls this for every object, so it also adds up those that are far larger than their pickles."""
        if isinstance(obj, str | list | dict):
            self.object_bytes += sys.getsizeof(obj)
        if isinstance(obj, str) and len(obj) > _LONG_STRING:
            # A reply that repeats the string holds it as JSON too, for as long as its client takes to read it.
            self.object_bytes += len(json.dumps(obj))
        return self._shared_indices.get(id(obj))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_load(self, pid: int) -> object:
        return self._shared[pid]


def _pickle(value: object, output: io.BytesIO, shared: Sequence[object]) -> int:
    """Pickles the value, and returns about how much memory it takes."""
    pickler = _Pickler(output, shared)
    pickler.dump(value)
    return output.tell() + pickler.object_bytes


def _dumps(value: object, shared: Sequence[object]) -> bytes:
    output = io.BytesIO()
    size = _pickle(value, output, shared)
    pickle.dump(size, output)
    return output.getvalue()


def _loads(data: bytes, shared: Sequence[object]) -> tuple[Any, int]:
    """Returns the value, and about how much memory it takes."""
    file = io.BytesIO(data)
    value = _Unpickler(file, shared).load()
    size = pickle.load(file)
    return value, size
