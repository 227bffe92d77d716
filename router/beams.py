"""Runs a request's beam searches on the cluster. Each step is a stream like any other, so it too outlives its node."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from common_engine.errors import RequestError
from common_engine.protocol.events import Token
from common_engine.protocol.request import Request
from common_engine.text.answer import AnswerShape
from common_engine.text.beams import BeamSearch
from common_engine.text.choice import PLAIN_TEXT, ChoiceReader, Piece
from router.generation import Generation
from router.remote_node import RemoteNode
from router.services import Services
from router.slo import Slo
from router.stream import Stream, Wishes


async def search_beams(
    services: Services, first_steps: Generation, searches: Sequence[BeamSearch], wishes: Wishes, shape: AnswerShape
) -> list[tuple[int, Piece]]:
    """`first_steps` has been placed and admitted as a request of one token for each prompt. It gets the usage."""
    if any(node.status.caching_is_off for node in first_steps.decode_nodes):
        raise RequestError("Beam search needs prefix caching, which this server has turned off.", "use_beam_search")
    tokens, homes = await _tokens_of(first_steps), first_steps.decode_nodes
    tasks = [
        asyncio.create_task(_finish(services, *each, wishes)) for each in zip(searches, tokens, homes, strict=True)
    ]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    pieces = await services.off_loop(partial(_read, services, searches, shape))
    first_steps.usage.completion_tokens = len(pieces)
    return pieces


async def _finish(services: Services, search: BeamSearch, first: Token, home: RemoteNode, wishes: Wishes) -> None:
    def prepare(step: Generation, requests: list[Request], home: RemoteNode) -> list[Stream]:
        return [
            step.prepare(each, PLAIN_TEXT, replace(wishes, mode="local", slo=Slo(), home=home), home)
            for each in requests
        ]

    search.advance([first])
    while requests := search.requests():
        with contextlib.closing(Generation(services.dispatcher, services.model.frontend.tokenizer)) as step:
            for stream in await services.off_loop(partial(prepare, step, requests, home)):
                step.go_on_with(stream)
            search.advance(await _tokens_of(step))
            home = step.decode_nodes[0]


async def _tokens_of(step: Generation) -> list[Token]:
    tokens = {index: piece.token async for pieces in step for index, piece in pieces}
    return [tokens[index] for index in sorted(tokens)]


def _read(services: Services, searches: Sequence[BeamSearch], shape: AnswerShape) -> list[tuple[int, Piece]]:
    pieces = []
    beams = ((search, choice) for search in searches for choice in range(len(search.finished)))
    for index, (search, choice) in enumerate(beams):
        reader = ChoiceReader(services.model.frontend.tokenizer, search.request, shape)
        pieces += [(index, reader.read(token)) for token in search.as_tokens(choice) if not reader.finished]
    return pieces
