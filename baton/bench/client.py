"""Streams completions from any OpenAI-compatible server, and notes when each chunk came."""

import asyncio
import contextlib
import random
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
import orjson

from baton.bench.config import ServeSettings
from baton.bench.replies import Reply
from baton.cli.client import base_url, is_local, without_credentials
from baton.simulation.load import SEGMENT_TOKENS, Arrival
from common_engine.support.errors import StartupError, first_line

UNREACHABLE = "the server cannot be reached"


class Client:
    def __init__(self, http: aiohttp.ClientSession, settings: ServeSettings, card: dict[str, Any]) -> None:
        self.model: str = card["id"]
        self.context: int | None = card.get("max_model_len")
        self.segment_tokens: float = SEGMENT_TOKENS
        self.on_end: Callable[[Reply], object] = lambda reply: None
        self.short_answers = 0
        self._http = http
        self._url = f"{base_url(settings.url)}/v1/completions"
        # The lowest ids are often special tokens.
        self._ids = range(settings.vocab_size // 30, settings.vocab_size)
        self._segments: dict[int, list[int]] = {}
        self._cache_salt = ""

    async def at_their_times(self, load: list[Arrival]) -> list[Reply]:
        self._begin_run()
        begun = time.perf_counter()
        tasks = []
        for arrival in load:
            await asyncio.sleep(begun + arrival.seconds - time.perf_counter())
            tasks.append(asyncio.create_task(self.send(arrival, Reply(arrival.prompt_tokens, begun + arrival.seconds))))
        return await asyncio.gather(*tasks)

    async def in_a_closed_loop(self, load: list[Arrival], clients: int) -> list[Reply]:
        self._begin_run()
        remaining = iter(load)

        async def one_by_one() -> list[Reply]:
            return [await self.send(each, Reply(each.prompt_tokens, time.perf_counter())) for each in remaining]

        return [reply for own in await asyncio.gather(*(one_by_one() for _ in range(clients))) for reply in own]

    async def send(self, arrival: Arrival, reply: Reply) -> Reply:
        fixed = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        body = {"model": self.model, "max_tokens": arrival.output_tokens} | fixed
        if arrival.text is None:
            body["prompt"] = self._prompt(arrival)
        else:
            body |= {"prompt": arrival.text, "cache_salt": self._cache_salt}
        try:
            async with self._http.post(self._url, data=orjson.dumps(body)) as response:
                reply.failure = await (_read(response, reply) if response.status == 200 else _refusal(response))
        except aiohttp.ClientConnectorError as error:
            reply.failure = f"{UNREACHABLE}: {first_line(error)}"
        except TimeoutError:
            reply.failure = "it took longer than --timeout"
        except (aiohttp.ClientError, ValueError, TypeError, AttributeError, KeyError) as error:
            reply.failure = f"{type(error).__name__}: {first_line(error)}"
        reply.ended = time.perf_counter()
        self.short_answers += reply.has_usage and not reply.failure and reply.tokens < arrival.output_tokens
        self.on_end(reply)
        return reply

    def _begin_run(self) -> None:
        """Keeps a run from finding the last one's prompts cached."""
        self._segments.clear()
        self._cache_salt = secrets.token_hex(16)

    def _prompt(self, arrival: Arrival) -> list[int]:
        """It is new each time, but for the segments that the trace says it shares."""
        prompt: list[int] = []
        for index, segment in enumerate(arrival.segments):
            if segment not in self._segments:
                length = round((index + 1) * self.segment_tokens) - round(index * self.segment_tokens)
                self._segments[segment] = random.choices(self._ids, k=length)
            prompt += self._segments[segment]
        return prompt[: arrival.prompt_tokens] + random.choices(self._ids, k=arrival.prompt_tokens - len(prompt))


async def _read(response: aiohttp.ClientResponse, reply: Reply) -> str:
    """Returns what went wrong, if anything did."""
    has_finished = False
    empty_at_first = 0
    async for line in response.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        event = orjson.loads(data)
        if event.get("error"):
            return f"in the stream: {_message(event)}"
        if event.get("choices"):
            empty_at_first += empty_at_first == len(reply.arrivals) and not event["choices"][0].get("text")
            reply.arrivals.append(time.perf_counter())
            has_finished |= bool(event["choices"][0].get("finish_reason"))
        if event.get("usage"):
            reply.tokens = event["usage"]["completion_tokens"]
            reply.has_usage = True
            reply.prompt_tokens = event["usage"].get("prompt_tokens") or reply.prompt_tokens
    reply.tokens = reply.tokens if reply.has_usage else len(reply.arrivals)
    # An empty chunk may be a token with no text yet, or only a greeting. The count of tokens tells.
    del reply.arrivals[: min(empty_at_first, max(len(reply.arrivals) - max(reply.tokens, 1), 0))]
    return "" if has_finished else "the stream ended with no finish reason"


async def _refusal(response: aiohttp.ClientResponse) -> str:
    text = await response.text(errors="replace")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        text = _message(orjson.loads(text))
    return f"status {response.status}: {text[:200]}"


def _message(body: Any) -> str:
    return str(body["error"]["message"] if isinstance(body["error"], dict) else body["error"])


@contextlib.asynccontextmanager
async def connect(settings: ServeSettings) -> AsyncIterator[Client]:
    url = base_url(settings.url)
    headers = {"content-type": "application/json"}
    headers |= {"authorization": f"Bearer {settings.api_key[0]}"} if settings.api_key else {}
    shown = without_credentials(url)
    # One connection a request: some servers close theirs after a stream, and do not say so.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(settings.timeout)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=timeout, trust_env=not is_local(url)
    ) as http:
        try:
            async with http.get(f"{url}/v1/models") as response:
                if response.status != 200:
                    raise StartupError(
                        f"{shown}/v1/models answered with {await _refusal(response)} Check --url and --api-key."
                    )
                cards = {card["id"]: card for card in (await response.json())["data"]}
            card = cards.get(settings.model, {"id": settings.model}) if settings.model else next(iter(cards.values()))
        except (aiohttp.ClientError, TimeoutError, ValueError, KeyError, TypeError, StopIteration) as error:
            raise StartupError(f"No server lists a model at {shown} ({first_line(error)}). Check --url.") from None
        yield Client(http, settings, card)
