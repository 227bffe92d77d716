"""Runs a request's beam search on the cluster. Each beam's step is a stream, so a search survives its node too."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from common_engine.frontend.beam_search import BeamSearch, PromptBeams
from common_engine.frontend.output.choice import PLAIN_TEXT, ChoiceDelta
from common_engine.frontend.output.parser import OutputStructure
from common_engine.support.errors import RequestError
from router.cluster.remote_node import RemoteNode
from router.http.memory import PackedList, Reservation, token_object_bytes
from router.models.context import ServedModelContext
from router.services import Services
from router.slo import Slo
from router.streams.generation import Generation, RoutingHints, Stream, build_streams
from router.streams.stats import Usage

# Each beam's step has its own copy of the prompt, in the router and in the message to its node.
_BYTES_PER_BEAM_TOKEN = 8


class BeamSearchRunner:
    def __init__(
        self,
        search: BeamSearch,
        services: Services,
        model: ServedModelContext,
        hints: RoutingHints,
        memory: Reservation,
    ) -> None:
        self._search = search
        self._pacer = services.pacer
        self._in_thread = partial(services.workers.in_thread, hints.tenant)
        self._dispatcher = model.dispatcher
        self._tokenizer = model.input_processor.tokenizer
        self._hints = hints
        self._memory = memory

    def first_step_streams(self, generation: Generation, likely_node: RemoteNode | None) -> Iterator[Stream]:
        """The first step is admitted and placed like any request, in the name of the whole search."""
        for index, request in self._search.step_requests():
            hints = replace(self._hints, admission_params=self._search.prompts[index].request.params)
            yield Stream(
                request, hints, generation, tokenizer=self._tokenizer, structure=PLAIN_TEXT, likely_node=likely_node
            )

    async def run(self, first_step: Generation, structure: OutputStructure) -> list[PackedList[ChoiceDelta]]:
        """Finishes the search, and returns its beams as choices. `first_step` gets the usage of the whole request."""
        if any(stream.node and stream.node.status.caching_is_off for stream in first_step.streams):
            raise RequestError("Beam search needs prefix caching, which this server has turned off.", "use_beam_search")
        for beams in self._search.prompts:
            self._memory.grow(beams.request.params.n * len(beams.request.prompt) * _BYTES_PER_BEAM_TOKEN)
        await self._advance(first_step)
        nodes = [stream.node for stream in first_step.streams]
        while not self._search.is_finished:
            await self._run_step(nodes)
        first_step.usage = Usage(prompt_tokens=first_step.usage.prompt_tokens)
        choices: list[PackedList[ChoiceDelta]] = []
        for beams in self._search.prompts:
            choices += await self._in_thread(partial(self._read_choices, beams, structure, first_step.usage))
        return choices

    async def _run_step(self, nodes: list[RemoteNode | None]) -> None:
        """`nodes` holds the node that ran each prompt's last step, and is updated for the next."""
        tenant = self._hints.tenant
        step = Generation(self._memory)
        prompt_indices = []

        def make_streams() -> Iterator[Stream]:
            for index, request in self._search.step_requests():
                prompt_indices.append(index)
                node = nodes[index]
                hints = replace(self._hints, mode="local", slo=Slo(), previous_node=node, is_admitted=True)
                yield Stream(request, hints, step, tokenizer=self._tokenizer, structure=PLAIN_TEXT, likely_node=node)

        streams = await build_streams(make_streams(), self._in_thread)
        try:
            await self._pacer.wait(tenant, is_long=True)
            async for stream in self._pacer.each(streams, tenant):
                self._dispatcher.add_admitted(stream)
            await self._advance(step)
        finally:
            await self._dispatcher.abort(step.streams, self._pacer, tenant)
            step.discard()
        for index, stream in zip(prompt_indices, streams, strict=True):
            nodes[index] = stream.node

    async def _advance(self, step: Generation) -> None:
        """The memory of the step's tokens stays reserved, since the beams keep their logprobs."""
        tokens = [deltas.last.token for deltas in await step.wait_for_choices()]
        await self._in_thread(partial(self._search.advance, tokens))

    def _read_choices(
        self, beams: PromptBeams, structure: OutputStructure, usage: Usage
    ) -> list[PackedList[ChoiceDelta]]:
        choices = [PackedList[ChoiceDelta]() for _ in beams.finished]
        for choice, deltas in enumerate(choices):
            for delta in beams.read(choice, self._tokenizer, structure):
                usage.count(delta)
                deltas.append(delta, token_object_bytes(delta.token.logprobs))
        return choices
