"""Real streams, with a real tokeniser and memory budget, that are fed the tokens a node would send."""

import asyncio

import pytest

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.frontend.output.choice import PLAIN_TEXT
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.events import Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError
from router.http.memory import MemoryBudget, Reservation
from router.slo import Slo
from router.streams import generation as generation_module
from router.streams.generation import Generation, RoutingHints, Stream, build_streams
from router.streams.stats import Usage

PROMPT = [5, 6, 7]
HINTS = RoutingHints(mode="auto", slo=Slo(), tenant="", arrival_time=0, traceparent="")


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(Checkpoint.open(ModelSettings(model=str(tiny_model))))


@pytest.fixture
def add_stream(tokenizer):
    def add_stream(generation, prompt=PROMPT, **params):
        request = Request(prompt, SamplingParams(max_tokens=100, **params))
        stream = Stream(request, HINTS, generation, tokenizer=tokenizer, structure=PLAIN_TEXT, likely_node=None)
        generation.add_stream(stream)
        return stream

    return add_stream


def new_generation(**options):
    return Generation(Reservation(MemoryBudget(1 << 20), ""), **options)


def feed(stream, *token_ids, choice=0, **fields):
    for token_id in token_ids:
        stream.add_token(Token(0, choice, token_id, **fields))


async def start_reading(generation):
    reading = asyncio.ensure_future(anext(generation))
    await asyncio.sleep(0)
    return reading


def token_ids_of(deltas):
    return [delta.token.token for _, delta, _ in deltas]


async def test_the_fast_path_takes_deltas_only_while_none_is_queued(add_stream):
    generation = new_generation(is_streamed=True)
    stream = add_stream(generation)
    relayed = []

    def relay_all_but_22(index, delta):
        if delta.token.token == 22:
            return False
        relayed.append(delta.token.token)
        return True

    generation.fast_path = relay_all_but_22
    reading = await start_reading(generation)
    feed(stream, 21, 22, 23)
    assert token_ids_of(await reading) == [22, 23]

    reading = await start_reading(generation)
    feed(stream, 24)
    feed(stream, 25, finish_reason="length")
    assert token_ids_of(await reading) == [25]
    assert relayed == [21, 24]
    assert generation.usage.completion_tokens == 5
    assert await anext(generation, "ended") == "ended"


async def test_silence_after_relayed_tokens_still_gives_a_keep_alive(add_stream, monkeypatch):
    monkeypatch.setattr(generation_module, "KEEP_ALIVE_SECONDS", 0.05)
    generation = new_generation(is_streamed=True)
    stream = add_stream(generation)
    generation.fast_path = lambda index, delta: True
    reading = await start_reading(generation)
    feed(stream, 21)
    assert token_ids_of(await reading) == []


async def test_each_queued_delta_has_the_usage_of_its_own_moment(add_stream):
    generation = new_generation(is_streamed=True)
    stream = add_stream(generation)
    feed(stream, 21, 22, 23)
    assert [usage.completion_tokens for _, _, usage in await anext(generation)] == [1, 2, 3]


async def test_choices_are_numbered_across_prompts_and_a_prompt_counts_once(add_stream):
    generation = new_generation()
    first = add_stream(generation, n=2)
    second = add_stream(generation, n=2)
    for stream, choice, token_id in [(second, 1, 24), (first, 1, 22), (second, 0, 23), (first, 0, 21)]:
        feed(stream, token_id, choice=choice, finish_reason="length", cached_tokens=2)
    assert [deltas.last.token.token for deltas in await generation.wait_for_choices()] == [21, 22, 23, 24]
    assert generation.usage == Usage(prompt_tokens=6, cached_tokens=4, completion_tokens=4)


async def test_a_stop_string_finishes_a_choice_though_nobody_reads(add_stream, tokenizer):
    generation = new_generation(is_streamed=True)
    stream = add_stream(generation, stop=["world"])
    feed(stream, *tokenizer.encode("Hello world", add_special_tokens=False))
    deltas = [delta async for batch in generation for _, delta, _ in batch]
    assert "".join(delta.content for delta in deltas) == "Hello "
    assert deltas[-1].stop_reason == "world"


async def test_an_error_comes_after_the_deltas_before_it(add_stream):
    generation = new_generation(is_streamed=True)
    feed(add_stream(generation), 21)
    generation.fail(RequestError("The node failed."))
    assert token_ids_of(await anext(generation)) == [21]
    with pytest.raises(RequestError, match="The node failed"):
        await anext(generation)


async def test_output_is_refused_once_it_outgrows_the_budget(add_stream):
    stream = add_stream(new_generation(is_streamed=True, bytes_kept_per_token=100 << 10))
    feed(stream, 21, 22, 23)
    with pytest.raises(RequestError, match="--request-memory"):
        feed(stream, 24, 25)


async def test_a_moved_stream_resumes_with_its_output_so_far(add_stream):
    stream = add_stream(new_generation(), n=2)
    feed(stream, 21, 22, choice=1)
    assert stream.remaining_request() is stream.request
    stream.num_moves += 1
    assert stream.remaining_request().choices == {0: [], 1: [21, 22]}


async def test_streams_are_built_in_batches(add_stream, monkeypatch):
    monkeypatch.setattr(generation_module, "_TOKENS_PER_BATCH", 200)
    generation = new_generation()
    num_built_after_batch = []

    async def in_thread(work):
        result = await asyncio.to_thread(work)
        num_built_after_batch.append(len(generation.streams))
        return result

    streams = await build_streams((add_stream(generation, [5] * 100) for _ in range(5)), in_thread)
    assert streams == generation.streams
    assert num_built_after_batch == [2, 4, 5]
