"""Splits the fixed text of a chat format into its elements: tags, words and punctuation.

Models vary the whitespace between elements, so formats are compared and matched element by element.
"""

import functools
import re

# In a format's text, these characters of Unicode's private use area stand for a call's id and for its number.
CALL_ID = "\ue000"
CALL_NUMBER = "\ue001"

_TAG = re.compile(r"""<[^\s<>]+>|</?[^\s<>="']+|\[/?[A-Z][A-Z_ ]*\]|◁/?\w+▷""")
_ELEMENT = re.compile(rf"{_TAG.pattern}|\w+|\S")
_ELEMENT_OR_SPACE = re.compile(rf"{_ELEMENT.pattern}|\s")


@functools.lru_cache(1024)
def elements(text: str) -> tuple[str, ...]:
    """The elements of a format's text, without the whitespace between them."""
    return tuple(_ELEMENT.findall(text))


def tags(text: str) -> list[str]:
    """Elements such as `<tool_call>`, `<function` and `[TOOL_CALLS]`. A vocabulary may have a token for each."""
    return _TAG.findall(text)


def is_tag(text: str) -> bool:
    return _TAG.fullmatch(text) is not None


def starts_with_tag(text: str) -> bool:
    return _TAG.match(text.lstrip()) is not None


def common_prefix(first: str, second: str) -> str:
    """The longest common start that splits no element."""
    return "".join(_common(_ELEMENT_OR_SPACE.findall(first), _ELEMENT_OR_SPACE.findall(second)))


def common_suffix(first: str, second: str) -> str:
    """The longest common end that splits no element."""
    backwards = _common(_ELEMENT_OR_SPACE.findall(first)[::-1], _ELEMENT_OR_SPACE.findall(second)[::-1])
    return "".join(reversed(backwards))


def _common(first: list[str], second: list[str]) -> list[str]:
    common = []
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        common.append(one)
    return common
