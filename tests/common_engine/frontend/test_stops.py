import pytest
from hypothesis import given
from hypothesis import strategies as st

from common_engine.frontend.output.stop_strings import StopScanner


def scan_all(stops, parts, keep_match=False):
    scanner, sent = StopScanner(stops, keep_match=keep_match), ""
    for part in parts:
        text, stop = scanner.scan(part)
        sent += text
        if stop:
            return sent, stop
    return sent + scanner.flush(), None


def by_definition(stops, text, keep_match):
    for end in range(len(text) + 1):
        if stop := max((stop for stop in stops if text[:end].endswith(stop)), key=len, default=None):
            return text[: end if keep_match else end - len(stop)], stop
    return text, None


@given(st.lists(st.text("ab", min_size=1, max_size=5), max_size=3), st.text("abc", max_size=14), st.booleans())
def test_the_first_match_wins_at_every_split(stops, text, keep_match):
    splits = [[text[:i], text[i:j], text[j:]] for j in range(len(text) + 1) for i in range(j + 1)]
    for parts in [*splits, list(text)]:
        assert scan_all(stops, parts, keep_match) == by_definition(stops, text, keep_match)


@pytest.mark.parametrize("stops", [["ld", "or"], ["or", "ld"]])
def test_the_order_of_the_list_does_not_matter(stops):
    assert scan_all(stops, [" world"]) == (" w", "or")


def test_only_what_could_become_a_match_is_held_back():
    assert StopScanner(["END"]).scan("the EN") == ("the ", None)
