"""Drives an engine in this process until a batch is done."""

import itertools
from collections.abc import Callable, Iterator

from common_engine.engine import Engine
from common_engine.frontend.beam_search import BeamSearch
from common_engine.protocol.events import Event, Failure, LoadAdapter, Token
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError


def serve(engine: Engine, requests: dict[int, Request], take: Callable[[Token], None]) -> None:
    def receive(events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Failure):
                raise (RuntimeError if event.status >= 500 else RequestError)(event.message)
            if isinstance(event, LoadAdapter):
                engine.finish_lora_load(event, engine.load_lora(event))
            else:
                assert isinstance(event, Token)
                take(event)

    try:
        for request_id, request in requests.items():
            matchers = engine.grammar_compiler.matchers(request.grammar, len(request.choices))
            engine.add_request(request_id, request, matchers=matchers)
        while engine.step(receive):
            pass
    except BaseException:
        # Ctrl-C can strike in the middle of the scheduler's bookkeeping, so it starts afresh.
        engine.reset()
        raise


def search_beams(engine: Engine, searches: list[BeamSearch], on_done: Callable[[int], None]) -> None:
    tokens: list[Token] = []
    for group in _groups_that_fit(searches, engine):
        while steps := [(search, requests) for search in group if (requests := search.requests())]:
            tokens.clear()
            serve(engine, dict(enumerate(request for _, requests in steps for request in requests)), tokens.append)
            in_order = iter(sorted(tokens, key=lambda token: token.request_id))
            for search, requests in steps:
                search.advance(list(itertools.islice(in_order, len(requests))))
        on_done(len(group))


def _groups_that_fit(searches: list[BeamSearch], engine: Engine) -> Iterator[list[BeamSearch]]:
    """Between steps a beam's blocks are merely cached, so too many searches at once would evict each other's."""
    group, room = list[BeamSearch](), engine.limits.kv_cache_tokens
    for search in searches:
        params = search.request.params
        assert params and params.max_tokens  # noqa: PT018
        tokens = len(search.request.prompt) + params.n * (params.max_tokens + engine.config.kv_cache.block_size)
        if group and tokens > room:
            yield group
            group, room = [], engine.limits.kv_cache_tokens
        group.append(search)
        room -= tokens
    yield group
