"""Writes a grammar in llguidance's dialect of Lark, in which a chat format's tags may be single tokens."""

import json
import re
from collections.abc import Iterable
from typing import Any

from common_engine.frontend.tokenizer import Tokenizer
from common_engine.frontend.tools.markup import CALL_ID, CALL_NUMBER
from common_engine.support.errors import RequestError

MAX_GRAMMAR_CHARACTERS = 4 << 20
_VARIABLES = {CALL_ID: "/[a-zA-Z0-9]{9}/", CALL_NUMBER: "/[0-9]{1,4}/"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class LarkWriter:
    """Collects a grammar's rules. Its methods return Lark expressions, which refer to those rules."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str]) -> None:
        found = {marker: tokenizer.added_id(marker) for marker in markers}
        self._tokens = {marker: token for marker, token in found.items() if token is not None}
        self._special = re.compile(f"({'|'.join(map(re.escape, [*self._tokens, *_VARIABLES]))})")
        self._names = {"/(?s:.*)/": "TEXT"}  # Each rule's name is found by its expression.
        self._rules = ["TEXT: /(?s:.*)/"]
        self._included: dict[str, dict[str, Any]] = {}
        self._included_characters = 0

    def finish(self, start: str) -> str:
        main = {"name": "main", "lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *self._included.values()]})

    def include(self, grammar: dict[str, Any]) -> str:
        """Returns an expression for a separate grammar, such as a JSON Schema."""
        text = json.dumps(grammar)
        # Each parameter gets a copy of the definitions that it refers to, which can multiply a schema's size.
        self._included_characters += len(text)
        if self._included_characters > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"The grammar is above the limit of {MAX_GRAMMAR_CHARACTERS} characters.", "tools")
        part = self._included.setdefault(text, {"name": f"part{len(self._included)}", **grammar})
        return f"@{part['name']}"

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def terminal(self, expression: str) -> str:
        """Defines a terminal. The lexer does not backtrack, so free text and the markup that ends it must be one."""
        return self._define("TERMINAL", expression)

    def has_token(self, marker: str) -> bool:
        return marker in self._tokens

    def markup(self, markup: str) -> str:
        """Returns an expression for exactly this markup, in which a tag that has a token of its own is that token."""
        expressions = []
        for part in self._special.split(markup):
            if part in self._tokens:
                expressions.append(f"<[{self._tokens[part]}]>")
            elif part in _VARIABLES:
                expressions.append(_VARIABLES[part])
            elif part:
                expressions.append(literal(part))
        return " ".join(expressions) if expressions else '""'

    def text_then_markup(self, text: str, markup: str) -> str:
        """Returns an expression for a user's text, in which no tag is a token, and then markup."""
        first, *rest = self._special.split(markup)
        return f"{literal(text + first)} {self.markup(''.join(rest))}"

    def text_through(self, marker: str) -> str:
        """Returns an expression for any text and then the marker, either as its token or spelt out in others."""
        spelt = self._define("spelt", f"TEXT {literal(marker)}", "[lazy]")
        starts_with_token = any(map(marker.startswith, self._tokens))
        return f"({spelt} | TEXT {self.markup(marker)})" if starts_with_token else spelt

    def _define(self, prefix: str, expression: str, options: str = "") -> str:
        if expression not in self._names:
            self._names[expression] = f"{prefix}{len(self._names)}"
            self._rules.append(f"{self._names[expression]}{options}: {expression}")
        return self._names[expression]
