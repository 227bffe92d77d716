"""Tries each new grammar in a process of its own.

A long chain of references overflows llguidance's stack, and some small grammars take minutes or
gigabytes to compile. Here that costs only the request that brought them.
"""

import collections
import contextlib
import hashlib
import json
import resource
import signal
import subprocess
import sys
import threading
import weakref
from typing import NamedTuple

from common_engine.errors import RequestError
from common_engine.text.grammar import Grammar, finish_draft
from common_engine.text.guide import GuideCompiler
from common_engine.text.tokenizer import Tokenizer, Vocabulary

MAX_COMPILE_SECONDS = 5  # of CPU time, so that load does not change the verdict
_MOST_MEMORY = 2 << 30
# Less than any thread that compiles the grammar again.
_STACK_BYTES = 1 << 20
_REMEMBERED_BYTES = 32 << 20


class _Verdict(NamedTuple):
    definition: str = ""
    fault: str = ""


class GrammarChecker:
    """Any thread may use it. It starts a process for each check in progress, and keeps them."""

    def __init__(self, tokenizer: Tokenizer, seconds: float = MAX_COMPILE_SECONDS) -> None:
        self._tokenizer = tokenizer
        self._command = [sys.executable, "-P", "-m", __name__, str(seconds)]
        self._faults = {  # by the signal that ends the process
            signal.SIGPROF.value: f"it is too complex to compile within the limit of {seconds:g} s",
            signal.SIGABRT.value: f"it is too complex to compile within the limit of {_MOST_MEMORY >> 30} GiB",
        } | dict.fromkeys(
            (signal.SIGSEGV, signal.SIGBUS), "it is too complex, with too long a chain of references or properties"
        )
        self._idle: collections.deque[subprocess.Popen[bytes]] = collections.deque()
        self._verdicts: dict[bytes, _Verdict] = {}
        self._remembered = 0
        weakref.finalize(self, _stop_all, self._idle)

    def known_definition(self, grammar: Grammar) -> str:
        """Empty unless the grammar has passed before."""
        return self._verdicts.get(_digest(grammar), _Verdict()).definition

    def check(self, grammar: Grammar) -> str:
        """Returns the definition."""
        if (verdict := self._verdicts.get(_digest(grammar))) is None:
            if self._remembered > _REMEMBERED_BYTES:
                self._verdicts, self._remembered = {}, 0
            verdict = self._verdicts[_digest(grammar)] = self._try(grammar.draft)
            self._remembered += len(grammar.draft) + len(verdict.fault)
        if verdict.fault:
            raise RequestError(f"{grammar.param} cannot be used: {verdict.fault}", grammar.param)
        return verdict.definition

    def _try(self, draft: str) -> _Verdict:
        process, verdict = self._take_process(), b""
        assert process.stdin and process.stdout  # noqa: PT018
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(draft.encode() + b"\n")
                process.stdin.flush()
            verdict = process.stdout.readline()
        finally:
            if verdict:
                self._idle.append(process)
            else:
                _stop_all(collections.deque([process]))
        if not verdict and -process.returncode not in self._faults:
            raise RequestError(f"The grammar check ended with status {process.returncode}. Try again.", status=503)
        return _Verdict(*json.loads(verdict)) if verdict else _Verdict(fault=self._faults[-process.returncode])

    def _take_process(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _stop_all(collections.deque([process]))
            return process
        pipe = subprocess.PIPE
        process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, process_group=0)
        assert process.stdin
        # The process is sent the vocabulary, so that it need not import transformers.
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(self._tokenizer.vocabulary()).encode() + b"\n")
        return process


def _digest(grammar: Grammar) -> bytes:
    return hashlib.sha256(grammar.draft.encode()).digest()


def _stop_all(processes: collections.deque[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        with contextlib.suppress(OSError), process:
            process.kill()


def _answer_checks(compiler: GuideCompiler, seconds: float) -> None:
    """Reads a draft from each line and writes its verdict, until the parent is gone."""
    for draft in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            verdict = _Verdict(finish_draft(draft))
            compiler.compile(verdict.definition)
        except RequestError as error:
            verdict = _Verdict(fault=str(error))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


def _main() -> None:
    compiler = GuideCompiler(Vocabulary(*json.loads(sys.stdin.readline())))
    with contextlib.suppress(RequestError):
        compiler.vocabulary()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    threading.stack_size(_STACK_BYTES)
    checker = threading.Thread(target=_answer_checks, args=(compiler, float(sys.argv[1])))
    checker.start()
    checker.join()


if __name__ == "__main__":
    _main()
