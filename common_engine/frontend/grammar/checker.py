"""Test-compiles each new grammar in a child process with limits on its time, memory and stack.

A long chain of references overflows llguidance's stack, and some small grammars take minutes or
gigabytes to compile. In the child process, that fails only the request that sent the grammar.
"""

import hashlib
import json
import threading
from functools import partial
from typing import NamedTuple

from common_engine.frontend.grammar.builder import Grammar, translate_grammar
from common_engine.frontend.grammar.matcher import GrammarCompiler
from common_engine.frontend.tokenizer import Tokenizer, Vocabulary
from common_engine.support.errors import RequestError
from common_engine.support.limited_process import Handler, LimitedProcess, LimitExceeded, ProcessLimits
from common_engine.support.sizes import format_size

MAX_COMPILE_SECONDS = 5
_DEFAULT_MEMORY = 2 << 30
# This is less than the stack of any thread that compiles the grammar again, so what passes here is safe there.
_STACK_BYTES = 1 << 20
_MAX_CACHE_BYTES = 16 << 20
_BYTES_PER_CACHE_ENTRY = 256


class _CheckResult(NamedTuple):
    definition: str = ""
    reason: str = ""


class GrammarChecker:
    """Checks one new grammar at a time, and caches the results. Any thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer, seconds: float = MAX_COMPILE_SECONDS, memory_bytes: int = _DEFAULT_MEMORY
    ) -> None:
        # The process is sent the vocabulary, so that it need not import transformers.
        make_handler = partial(_make_handler, tokenizer.vocabulary())
        self.process = LimitedProcess(make_handler, ProcessLimits(seconds, memory_bytes, _STACK_BYTES))
        self._limit_reasons = {
            "cpu": f"it is too complex to compile within the limit of {seconds:g} s",
            "memory": f"it is too complex to compile within the limit of {format_size(memory_bytes)}",
            "stack": "it is too complex, with too long a chain of references or properties",
        }
        self._lock = threading.Lock()
        self._cache: dict[bytes, _CheckResult] = {}
        self._cache_bytes = 0

    def known_definition(self, grammar: Grammar) -> str:
        """Returns the definition of a grammar that has passed before, and otherwise ''. It never blocks."""
        return self._cache.get(_digest(grammar), _CheckResult()).definition

    def check(self, grammar: Grammar) -> str:
        """Returns the definition that engines compile, or raises `RequestError` if the grammar cannot be used."""
        with self._lock:
            result = self._cache.get(_digest(grammar))
            if result is None:
                result = self._try(grammar.source)
                self._add_to_cache(grammar, result)
        if result.reason:
            raise RequestError(f"{grammar.param} cannot be used: {result.reason}", grammar.param)
        return result.definition

    def _try(self, source: str) -> _CheckResult:
        try:
            definition, reason = json.loads(self.process.call(source.encode()))
            return _CheckResult(definition, reason)
        except LimitExceeded as error:
            return _CheckResult(reason=self._limit_reasons[error.resource])

    def _add_to_cache(self, grammar: Grammar, result: _CheckResult) -> None:
        if self._cache_bytes > _MAX_CACHE_BYTES:
            self._cache = {}
            self._cache_bytes = 0
        self._cache[_digest(grammar)] = result
        self._cache_bytes += _BYTES_PER_CACHE_ENTRY + len(result.definition) + len(result.reason)


def _digest(grammar: Grammar) -> bytes:
    return hashlib.sha256(grammar.source.encode()).digest()


def _make_handler(vocabulary: Vocabulary) -> Handler:
    compiler = GrammarCompiler(vocabulary)
    # Indexing the vocabulary now keeps that work out of the first grammar's limits.
    try:
        compiler.vocabulary()
    except RequestError as error:
        refusal = json.dumps(_CheckResult(reason=str(error))).encode()
        return lambda source: refusal
    return partial(_compile, compiler)


def _compile(compiler: GrammarCompiler, source: bytes) -> bytes:
    try:
        result = _CheckResult(translate_grammar(source.decode()))
        compiler.compile(result.definition)
    except RequestError as error:
        result = _CheckResult(reason=str(error))
    return json.dumps(result).encode()
