from hypothesis import assume, example, given
from hypothesis import strategies as st

from common_engine.frontend.output.detokenizer import Detokenizer

TEXT = st.lists(st.sampled_from([*"ab é世🙂\n\ufffd", " world", "  ", "Hello"]) | st.characters(codec="utf-8")).map(
    "".join
)


def pieces(tokenizer, tokens, prompt=()):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


@given(text=TEXT)
@example(text="🙂" * 40)
def test_an_answer_continues_its_prompt_at_every_split(frontend, text):
    tokenizer = frontend.tokenizer
    tokens = tokenizer.encode("a" + text, add_special_tokens=False)
    assume(tokenizer.decode(tokens) == "a" + text)  # the real model's vocabulary lacks a few bytes
    for split in range(1, len(tokens) + 1):
        head = b"".join(map(tokenizer.token_bytes, tokens[:split])).decode(errors="ignore").removeprefix(" ")
        assert head + "".join(pieces(tokenizer, tokens[split:], tokens[:split])) == "a" + text


@given(tokens=st.lists(st.integers(0, 519), max_size=80))
def test_any_tokens_give_the_text_of_their_bytes(frontend, tokens):
    tokenizer = frontend.tokenizer
    expected = b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")
    assert "".join(pieces(tokenizer, tokens, tokenizer.encode("Hello"))) == expected


def test_a_character_is_sent_once_it_is_whole(frontend):
    tokenizer = frontend.tokenizer
    prompt = tokenizer.encode("a")
    tokens = tokenizer.encode("a𓀀")[len(prompt) :]
    assert len(tokens) > 1
    assert pieces(tokenizer, tokens, prompt) == [""] * (len(tokens) - 1) + ["𓀀", ""]
    assert pieces(tokenizer, [], prompt + tokens[:1]) == [""]


def test_special_tokens_are_skipped_unless_asked_for(frontend):
    tokenizer = frontend.tokenizer
    (end,) = tokenizer.end_ids
    assert Detokenizer(tokenizer, [100], tokenizer.special_ids).add(end) == ""
    assert Detokenizer(tokenizer, [100]).add(end) == tokenizer.named_tokens["eos_token"]


@given(text=TEXT)
@example(text="Hello there")
def test_a_text_that_starts_with_the_output_reads_as_the_tokeniser_decodes_it(frontend, text):
    tokens = frontend.tokenizer.encode(text, add_special_tokens=False)
    detokenizer = Detokenizer(frontend.tokenizer, starts_text=True)
    assert "".join([*map(detokenizer.add, tokens), detokenizer.flush()]) == frontend.tokenizer.decode(tokens)
