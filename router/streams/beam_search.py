"""Runs a request's beam searches on the cluster. Each step is a stream like any other, so it too outlives its node."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from common_engine.frontend.beam_search import BeamSearch
from common_engine.frontend.output.choice import PLAIN_TEXT, ChoiceDelta, ChoiceReader
from common_engine.frontend.output.message import OutputStructure
from common_engine.protocol.events import Token
from common_engine.support.errors import RequestError
from router.cluster.remote_node import RemoteNode
from router.http.memory import Reservation
from router.services import Services
from router.slo import Slo
from router.streams.generation import Generation
from router.streams.packed_list import PackedList, object_bytes
from router.streams.stream import RoutingHints, Stream
from router.streams.usage import Usage


async def search_beams(
    services: Services,
    first_steps: Generation,
    searches: Sequence[BeamSearch],
    wishes: RoutingHints,
    shape: OutputStructure,
    memory: Reservation,
) -> list[PackedList[ChoiceDelta]]:
    """`first_steps` has been placed and admitted as a request of one token for each prompt. It gets the usage."""
    if any(node.status.caching_is_off for node in first_steps.decode_nodes):
        raise RequestError("Beam search needs prefix caching, which this server has turned off.", "use_beam_search")
    tokens = await _tokens_of(first_steps)
    homes = first_steps.decode_nodes
    tasks = [
        asyncio.create_task(_finish(services, *each, wishes, memory))
        for each in zip(searches, tokens, homes, strict=True)
    ]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    usage = first_steps.usage
    usage.completion_tokens = usage.reasoning_tokens = usage.cached_tokens = 0
    choices: list[PackedList[ChoiceDelta]] = []
    for search in searches:
        choices += await services.workers.in_thread(wishes.tenant, partial(_read, services, search, shape, usage))
    return choices


async def _finish(
    services: Services, search: BeamSearch, first: Token, home: RemoteNode, wishes: RoutingHints, memory: Reservation
) -> None:
    def prepare(step: Generation, home: RemoteNode) -> list[Stream]:
        return [
            step.prepare(each, PLAIN_TEXT, replace(wishes, mode="local", slo=Slo(), home=home), home)
            for each in search.requests()
        ]

    assert search.request.params
    # Each beam's step has its own copy of the prompt, in the router and in the message to the node.
    memory.grow(search.request.params.n * len(search.request.prompt) * 8)
    search.advance([first])
    while search.is_running:
        with contextlib.closing(Generation(services.dispatcher, services.model.frontend.tokenizer, memory)) as step:
            streams = await services.workers.in_thread(wishes.tenant, partial(prepare, step, home))
            await services.pacer.wait(wishes.tenant, is_long=True)
            for stream in streams:
                step.go_on_with(stream)
            search.advance(await _tokens_of(step))
            home = step.decode_nodes[0]
        step.discard()


async def _tokens_of(step: Generation) -> list[Token]:
    """The memory of these tokens stays reserved, since the beams keep what they say."""
    return [pieces.last.token for pieces in await step.choices()]


def _read(
    services: Services, search: BeamSearch, shape: OutputStructure, usage: Usage
) -> list[PackedList[ChoiceDelta]]:
    choices = [PackedList[ChoiceDelta]() for _ in search.finished]
    for choice, pieces in enumerate(choices):
        reader = ChoiceReader(services.model.frontend.tokenizer, search.request, shape)
        for token in search.as_tokens(choice):
            piece = reader.read(token)
            usage.count(piece)
            pieces.append(piece, object_bytes(token.logprobs))
            if reader.finished:
                break
    return choices
