import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from common_engine.frontend.output.detokenizer import Detokenizer, StopChecker

TEXT = st.lists(st.sampled_from([*"ab é世🙂\n\ufffd", " world", "  ", "Hello"]) | st.characters(codec="utf-8")).map(
    "".join
)


def detokenize(tokenizer, tokens, prompt=()):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


@given(text=TEXT)
@example(text="🙂" * 40)
def test_an_output_continues_its_prompt_at_every_split(frontend, text):
    tokenizer = frontend.tokenizer
    tokens = tokenizer.encode("a" + text, add_special_tokens=False)
    assume(tokenizer.decode(tokens) == "a" + text)  # The real model's vocabulary lacks a few bytes.
    for split in range(1, len(tokens) + 1):
        head = b"".join(map(tokenizer.token_bytes, tokens[:split])).decode(errors="ignore").removeprefix(" ")
        assert head + "".join(detokenize(tokenizer, tokens[split:], tokens[:split])) == "a" + text


@given(tokens=st.lists(st.integers(0, 519), max_size=80))
def test_any_tokens_give_the_text_of_their_bytes(frontend, tokens):
    tokenizer = frontend.tokenizer
    expected = b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")
    assert "".join(detokenize(tokenizer, tokens, tokenizer.encode("Hello"))) == expected


def test_a_character_is_sent_once_it_is_whole(frontend):
    tokenizer = frontend.tokenizer
    prompt = tokenizer.encode("a")
    tokens = tokenizer.encode("a𓀀")[len(prompt) :]
    assert len(tokens) > 1
    assert detokenize(tokenizer, tokens, prompt) == [""] * (len(tokens) - 1) + ["𓀀", ""]
    assert detokenize(tokenizer, [], prompt + tokens[:1]) == [""]


def test_special_tokens_are_skipped_unless_asked_for(frontend):
    tokenizer = frontend.tokenizer
    (end,) = tokenizer.eos_token_ids
    assert Detokenizer(tokenizer, [100], tokenizer.special_ids).add(end) == ""
    assert Detokenizer(tokenizer, [100]).add(end) == tokenizer.named_tokens["eos_token"]


@given(text=TEXT)
@example(text="Hello there")
def test_a_text_that_starts_with_the_output_reads_as_the_tokeniser_decodes_it(frontend, text):
    tokens = frontend.tokenizer.encode(text, add_special_tokens=False)
    detokenizer = Detokenizer(frontend.tokenizer, starts_text=True)
    assert "".join([*map(detokenizer.add, tokens), detokenizer.flush()]) == frontend.tokenizer.decode(tokens)


def scan_all(stops, parts, include_stop_str=False):
    checker = StopChecker(stops, include_stop_str=include_stop_str)
    sent = ""
    for part in parts:
        text, stop = checker.scan(part)
        sent += text
        if stop:
            return sent, stop
    return sent + checker.flush(), None


def by_definition(stops, text, include_stop_str):
    for end in range(len(text) + 1):
        stop = max((stop for stop in stops if text[:end].endswith(stop)), key=len, default=None)
        if stop:
            return text[: end if include_stop_str else end - len(stop)], stop
    return text, None


@given(st.lists(st.text("ab", min_size=1, max_size=5), max_size=3), st.text("abc", max_size=14), st.booleans())
def test_the_first_match_wins_at_every_split(stops, text, include_stop_str):
    splits = [[text[:i], text[i:j], text[j:]] for j in range(len(text) + 1) for i in range(j + 1)]
    for parts in [*splits, list(text)]:
        assert scan_all(stops, parts, include_stop_str) == by_definition(stops, text, include_stop_str)


@pytest.mark.parametrize("stops", [["ld", "or"], ["or", "ld"]])
def test_the_order_of_the_list_does_not_matter(stops):
    assert scan_all(stops, [" world"]) == (" w", "or")


def test_only_what_could_become_a_match_is_held_back():
    assert StopChecker(["END"]).scan("the EN") == ("the ", None)
