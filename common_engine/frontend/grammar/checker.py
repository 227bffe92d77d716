"""Tries each new grammar in a process of its own.

A long chain of references overflows llguidance's stack, and some small grammars take minutes or
gigabytes to compile. Here that costs only the request that brought them.
"""

import hashlib
import json
import threading
from functools import partial
from typing import NamedTuple

from common_engine.frontend.grammar.builder import Grammar, finish_draft
from common_engine.frontend.grammar.matcher import GrammarCompiler
from common_engine.frontend.tokenizer import Tokenizer, Vocabulary
from common_engine.support.errors import RequestError
from common_engine.support.limited_process import Handler, LimitedProcess, LimitExceeded, ProcessLimits
from common_engine.support.sizes import format_size

MAX_COMPILE_SECONDS = 5
_DEFAULT_MEMORY = 2 << 30
# Less than any thread that compiles the grammar again.
_STACK_BYTES = 1 << 20
_REMEMBERED_BYTES = 16 << 20
_BYTES_PER_VERDICT = 256


class _Verdict(NamedTuple):
    definition: str = ""
    fault: str = ""


class GrammarChecker:
    """Any thread may use it. It checks one new grammar at a time."""

    def __init__(
        self, tokenizer: Tokenizer, seconds: float = MAX_COMPILE_SECONDS, memory_bytes: int = _DEFAULT_MEMORY
    ) -> None:
        # The process is sent the vocabulary, so that it need not import transformers.
        make_handler = partial(_make_handler, tokenizer.vocabulary())
        self.process = LimitedProcess(make_handler, ProcessLimits(seconds, memory_bytes, _STACK_BYTES))
        self._faults = {
            "cpu": f"it is too complex to compile within the limit of {seconds:g} s",
            "memory": f"it is too complex to compile within the limit of {format_size(memory_bytes)}",
            "stack": "it is too complex, with too long a chain of references or properties",
        }
        self._lock = threading.Lock()
        self._verdicts: dict[bytes, _Verdict] = {}
        self._remembered_bytes = 0

    def known_definition(self, grammar: Grammar) -> str:
        """Empty unless the grammar has passed before."""
        return self._verdicts.get(_digest(grammar), _Verdict()).definition

    def check(self, grammar: Grammar) -> str:
        """Returns the definition."""
        with self._lock:
            if (verdict := self._verdicts.get(_digest(grammar))) is None:
                verdict = self._try(grammar.draft)
                self._remember(grammar, verdict)
        if verdict.fault:
            raise RequestError(f"{grammar.param} cannot be used: {verdict.fault}", grammar.param)
        return verdict.definition

    def _try(self, draft: str) -> _Verdict:
        try:
            return _Verdict(*json.loads(self.process.call(draft.encode())))
        except LimitExceeded as error:
            return _Verdict(fault=self._faults[error.resource])

    def _remember(self, grammar: Grammar, verdict: _Verdict) -> None:
        if self._remembered_bytes > _REMEMBERED_BYTES:
            self._verdicts = {}
            self._remembered_bytes = 0
        self._verdicts[_digest(grammar)] = verdict
        self._remembered_bytes += _BYTES_PER_VERDICT + len(verdict.definition) + len(verdict.fault)


def _digest(grammar: Grammar) -> bytes:
    return hashlib.sha256(grammar.draft.encode()).digest()


def _make_handler(vocabulary: Vocabulary) -> Handler:
    compiler = GrammarCompiler(vocabulary)
    # Indexing the vocabulary now keeps that work out of the first grammar's limits.
    try:
        compiler.vocabulary()
    except RequestError as error:
        refusal = json.dumps(_Verdict(fault=str(error))).encode()
        return lambda draft: refusal
    return partial(_compile, compiler)


def _compile(compiler: GrammarCompiler, draft: bytes) -> bytes:
    try:
        verdict = _Verdict(finish_draft(draft.decode()))
        compiler.compile(verdict.definition)
    except RequestError as error:
        verdict = _Verdict(fault=str(error))
    return json.dumps(verdict).encode()
