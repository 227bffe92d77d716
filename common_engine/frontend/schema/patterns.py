"""Rewrites a JSON Schema `pattern`, which is in JavaScript's syntax, in the Rust syntax that llguidance reads."""

import re

_ESCAPE = (
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"  # This is a surrogate pair.
    r"|\\[pPux]\{[^{}]*\}|\\[pP][A-Z]|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\c[a-zA-Z]|\\."
)
# JavaScript rejects a lone `]`, so `[]a]` and `[[:alpha:]]` are read as Python or Rust reads them.
_CLASS = r"\[\^?+(?:\](?=(?:\\.|[^\[\]\\])*+\]))?+(?:\[:\w+:\]|\\.|[^\]\\])*+\]"
_GROUP = r"\(\?(?:<?[=!]|P?<\w+>|[a-zA-Z-]*[:)])"
_TOKEN = re.compile(rf"{_ESCAPE}|{_CLASS}|{_GROUP}|\{{(?:\d+,?\d*|,\d+)\}}|.", re.DOTALL)
_CLASS_ITEM = re.compile(rf"{_ESCAPE}|\[:\w+:\]|.", re.DOTALL)
_CONTROLS = {"0": "\0", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_ANY = r"[\s\S]"
_LINE_BREAK = r"[\n\r\x{2028}\x{2029}]"
_DOT = f"[^{_LINE_BREAK}]"
_MAX_LOOK_AHEAD_LENGTH = 64


class PatternError(ValueError):
    """The pattern cannot be enforced."""


def translate_pattern(pattern: str) -> list[str]:
    """Returns regexes without look-around. A string matches the pattern exactly if it matches all of them."""
    tokens = _translate_tokens(pattern)
    regexes = []
    # A look-ahead right after `^` is a second condition on the whole string, as in Zod's e-mail address.
    while tokens[:1] == ["^"] and tokens[1:2] in (["(?="], ["(?!"]) and len(_alternatives(tokens)) == 1:
        end = _group_end(tokens, 1)
        if tokens[end + 1 : end + 2] and tokens[end + 1][0] in "?*+{":
            raise PatternError("it repeats a look-ahead")
        if tokens[1] == "(?=":
            regexes.append(f"^(?:{_join(tokens[2:end])})")
        else:
            regexes += [_complement(option) for option in _alternatives(tokens[2:end])]
        tokens = ["^", *tokens[end + 1 :]]
    return [*regexes, _join(tokens)]


def _translate_tokens(pattern: str) -> list[str]:
    """Splits a pattern into translated tokens. Whatever stands for one character becomes a class in brackets."""
    tokens = []
    dot = _DOT
    for match in _TOKEN.finditer(pattern):
        token = match[0]
        if token == "[":
            raise PatternError("it has an unclosed character class")
        if re.fullmatch(r"\(\?[a-z]*s[a-z-]*[:)]", token):
            dot = "."  # The pattern's own flag decides what a dot matches.
        tokens.append(dot if token == "." else _translate_token(token))
    return tokens


def _translate_token(token: str) -> str:
    if token in (r"\b", r"\B"):
        raise PatternError("it has a word boundary")
    if token in (r"\A", r"\z", r"\Z"):
        return "^" if token == r"\A" else "$"
    if token.startswith("["):
        return _translate_class(token)
    if token.startswith("{,"):
        return "{0" + token[1:]
    if token.endswith(">") and token.startswith("("):
        return "("
    if token[0] in "^$|()?*+" or (token[0] == "{" and len(token) > 1):
        return token
    return f"[{_translate_item(token)}]"


def _translate_class(token: str) -> str:
    negation = "^" if token.startswith("[^") else ""
    items = _CLASS_ITEM.findall(token[1 + len(negation) : -1])
    if not items:
        return _ANY if negation else f"[^{_ANY}]"
    translated = []
    index = 0
    while index < len(items):
        low, *rest = items[index : index + 3]
        if len(rest) == 2 and rest[0] == "-" and _character(low) and _character(rest[1]):
            translated.append(f"{_translate_item(low)}-{_translate_item(rest[1])}")
            index += 3
        else:
            translated.append(_translate_item(low))
            index += 1
    return f"[{negation}{''.join(translated)}]"


def _translate_item(item: str) -> str:
    """Rust gives a meaning to `\\<`, `&&` and more, so only letters and digits are written as themselves."""
    character = _character(item)
    if character is None:
        return item
    return character if character.isalnum() else f"\\x{{{ord(character):x}}}"


def _character(item: str) -> str | None:
    """Returns the one character that an item stands for, or None if it stands for a set."""
    if len(item) == 1:
        return item
    letter = item[1]
    if item.startswith("[") or letter in "dDwWsSpP":
        return None
    if letter in "ux" and len(item) > 2:
        try:
            units = "".join(chr(int(digits.strip("{}"), 16)) for digits in item[2:].split("\\u"))
            return units.encode("utf-16", "surrogatepass").decode("utf-16")
        except (ValueError, OverflowError):
            raise PatternError(f"{item[:20]} is not a character") from None
    if letter == "c" and len(item) == 3:
        return chr(ord(item[2]) % 32)
    if letter in "123456789k":
        raise PatternError("it has a back-reference")
    if letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
        raise PatternError(f"it has the unknown escape {item}")
    return _CONTROLS.get(letter, letter)


def _join(tokens: list[str]) -> str:
    if {"(?=", "(?!", "(?<=", "(?<!"} & set(tokens):
        raise PatternError("it has look-around other than a look-ahead right after ^")
    return "".join(tokens)


def _depth_change(token: str) -> int:
    if token.startswith("("):
        return 0 if token.endswith(")") else 1  # A token such as `(?i)` opens no group.
    return -1 if token.endswith(")") else 0


def _group_end(tokens: list[str], start: int) -> int:
    depth = 0
    for index in range(start, len(tokens)):
        depth += _depth_change(tokens[index])
        if depth == 0:
            return index
    raise PatternError("it has an unclosed group")


def _alternatives(tokens: list[str]) -> list[list[str]]:
    options: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += _depth_change(token)
        if token == "|" and depth == 0:
            options.append([])
        else:
            options[-1].append(token)
    return options


def _complement(tokens: list[str]) -> str:
    """Returns a regex for the strings that do not begin with a match of these tokens. Only usual forms are known."""
    tokens = tokens[1:] if tokens[:1] == ["^"] else tokens
    # The form is the pattern with a `c` in place of each character class.
    form = "".join("c" if token.startswith("[") else token for token in tokens)
    if re.fullmatch(r"c*\$?", form) and 0 < len(tokens) <= _MAX_LOOK_AHEAD_LENGTH:  # Examples: (?!\.) and (?!admin$)
        classes = tokens[: form.count("c")]
        options = [f"{''.join(classes[:index])}(?:$|[^{last}])" for index, last in enumerate(classes)]
        if form.endswith("$"):
            options.append("".join(classes) + _ANY)
        return f"^(?:{'|'.join(options)})"
    if form == "c*$":  # Example: (?!\s*$)
        return f"[^{tokens[0]}]"
    if form == "c+$":
        return f"^$|[^{tokens[0]}]"
    if form in ("c*c", "c*cc") and tokens[2] == tokens[-1]:  # Examples: (?!.*\s) and (?!.*\.\.)
        skipped = tokens[0]
        banned = tokens[2]
        other = f"[{skipped}&&[^{banned}]]"
        end = f"(?:$|[^{skipped}{banned}])"
        if form == "c*c":
            return f"^{other}*{end}"
        both = f"[{skipped}&&{banned}]"
        return f"^(?:{both}?{other})*(?:{both}?{end}|[{banned}&&[^{skipped}]](?:$|[^{banned}]))"
    raise PatternError("its negative look-ahead is too general")
