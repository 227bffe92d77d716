"""The load generator: streams completions from any OpenAI-compatible server, and records when each chunk arrives."""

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
from baton.cli.client import base_url, is_local, without_credentials
from baton.results import RequestResult
from baton.simulation.load import SEGMENT_TOKENS, Arrival
from common_engine.support.errors import StartupError, first_line

UNREACHABLE = "the server cannot be reached"


class Client:
    def __init__(self, http: aiohttp.ClientSession, settings: ServeSettings, model_card: dict[str, Any]) -> None:
        self.model: str = model_card["id"]
        self.max_model_len: int | None = model_card.get("max_model_len")
        # A trace's shared segments shrink with its prompts, so their length may be fractional.
        self.tokens_per_segment: float = SEGMENT_TOKENS
        self.on_finish: Callable[[RequestResult], object] = lambda result: None
        # This counts the completions with fewer tokens than requested, which show that `ignore_eos` has no effect.
        self.num_short_completions = 0
        self._http = http
        self._url = f"{base_url(settings.url)}/v1/completions"
        # The lowest ids are often special tokens.
        self._token_ids = range(settings.vocab_size // 30, settings.vocab_size)
        self._segment_token_ids: dict[int, list[int]] = {}
        self._cache_salt = ""

    async def run_open_loop(self, load: list[Arrival]) -> list[RequestResult]:
        """Sends each request at its arrival time, whether or not the earlier ones have finished."""
        self._begin_run()
        start_time = time.perf_counter()
        tasks = []
        for arrival in load:
            scheduled_time = start_time + arrival.seconds
            await asyncio.sleep(scheduled_time - time.perf_counter())
            tasks.append(asyncio.create_task(self.send(arrival, RequestResult(arrival.prompt_tokens, scheduled_time))))
        return await asyncio.gather(*tasks)

    async def run_closed_loop(self, load: list[Arrival], concurrency: int) -> list[RequestResult]:
        """Keeps `concurrency` requests in flight, and ignores the arrival times."""
        self._begin_run()
        remaining = iter(load)

        async def send_one_by_one() -> list[RequestResult]:
            return [await self.send(each, RequestResult(each.prompt_tokens, time.perf_counter())) for each in remaining]

        results_by_sender = await asyncio.gather(*(send_one_by_one() for _ in range(concurrency)))
        return [result for results in results_by_sender for result in results]

    async def send(self, arrival: Arrival, result: RequestResult) -> RequestResult:
        """Fills in `result` as the response streams, so that the caller can watch its progress."""
        try:
            async with self._http.post(self._url, data=orjson.dumps(self._body(arrival))) as response:
                if response.status == 200:
                    result.failure = await _read_stream(response, result)
                else:
                    result.failure = await _describe_error_response(response)
        except aiohttp.ClientConnectorError as error:
            result.failure = f"{UNREACHABLE}: {first_line(error)}"
        except TimeoutError:
            result.failure = "it took longer than --timeout"
        except (aiohttp.ClientError, ValueError, TypeError, AttributeError, KeyError) as error:
            result.failure = f"{type(error).__name__}: {first_line(error)}"
        result.end_time = time.perf_counter()
        if result.has_usage and not result.failure and result.num_output_tokens < arrival.output_tokens:
            self.num_short_completions += 1
        self.on_finish(result)
        return result

    def _begin_run(self) -> None:
        """Keeps a run from hitting the prefix cache that the previous run filled."""
        self._segment_token_ids.clear()
        self._cache_salt = secrets.token_hex(16)

    def _body(self, arrival: Arrival) -> dict[str, Any]:
        body = {
            "model": self.model,
            "max_tokens": arrival.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if arrival.text is None:
            return body | {"prompt": self._random_prompt(arrival)}
        return body | {"prompt": arrival.text, "cache_salt": self._cache_salt}

    def _random_prompt(self, arrival: Arrival) -> list[int]:
        """Returns new random token ids, except in the segments that the trace says are shared with other prompts."""
        prompt: list[int] = []
        for index, segment in enumerate(arrival.segments):
            if segment not in self._segment_token_ids:
                length = round((index + 1) * self.tokens_per_segment) - round(index * self.tokens_per_segment)
                self._segment_token_ids[segment] = random.choices(self._token_ids, k=length)
            prompt += self._segment_token_ids[segment]
        unique_suffix = random.choices(self._token_ids, k=arrival.prompt_tokens - len(prompt))
        return prompt[: arrival.prompt_tokens] + unique_suffix


async def _read_stream(response: aiohttp.ClientResponse, result: RequestResult) -> str:
    """Returns why the stream failed, or the empty string if it did not."""
    has_finished = False
    num_leading_empty_chunks = 0
    # An event of this API is a single line, so aiohttp's line reader is enough. A full SSE parser such as httpx-sse
    # takes a third more time per token, which the load generator would take from a server on the same machine.
    async for line in response.content:
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            continue
        chunk = orjson.loads(data)
        if chunk.get("error"):
            return f"in the stream: {_error_message(chunk)}"
        if chunk.get("choices"):
            choice = chunk["choices"][0]
            if num_leading_empty_chunks == len(result.chunk_times) and not choice.get("text"):
                num_leading_empty_chunks += 1
            result.chunk_times.append(time.perf_counter())
            if choice.get("finish_reason"):
                has_finished = True
        if chunk.get("usage"):
            result.has_usage = True
            result.num_output_tokens = chunk["usage"]["completion_tokens"]
            result.num_prompt_tokens = chunk["usage"].get("prompt_tokens") or result.num_prompt_tokens
    if not result.has_usage:
        result.num_output_tokens = len(result.chunk_times)
    # A leading empty chunk may be a token that has no text yet, or may only open the stream. It counts as the second
    # if there are more chunks than tokens.
    num_extra_chunks = max(len(result.chunk_times) - max(result.num_output_tokens, 1), 0)
    del result.chunk_times[: min(num_leading_empty_chunks, num_extra_chunks)]
    return "" if has_finished else "the stream ended with no finish reason"


async def _describe_error_response(response: aiohttp.ClientResponse) -> str:
    text = await response.text(errors="replace")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        text = _error_message(orjson.loads(text))
    return f"status {response.status}: {text[:200]}"


def _error_message(body: Any) -> str:
    error = body["error"]
    return str(error["message"] if isinstance(error, dict) else error)


@contextlib.asynccontextmanager
async def connect(settings: ServeSettings) -> AsyncIterator[Client]:
    url = base_url(settings.url)
    headers = {"content-type": "application/json"}
    if settings.api_key:
        headers["authorization"] = f"Bearer {settings.api_key[0]}"
    # Each request gets its own connection, because some servers close theirs after a stream without saying so.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=settings.timeout)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=timeout, trust_env=not is_local(url)
    ) as http:
        yield Client(http, settings, await _fetch_model_card(http, url, settings.model))


async def _fetch_model_card(http: aiohttp.ClientSession, url: str, model: str | None) -> dict[str, Any]:
    """Returns the model's entry in /v1/models. With no model named, it returns the first entry."""
    shown_url = without_credentials(url)
    try:
        async with http.get(f"{url}/v1/models") as response:
            if response.status != 200:
                cause = await _describe_error_response(response)
                raise StartupError(f"{shown_url}/v1/models returned {cause} Check --url and --api-key.")
            listing = await response.json()
        cards: dict[str, dict[str, Any]] = {card["id"]: card for card in listing["data"]}
        return cards.get(model, {"id": model}) if model else next(iter(cards.values()))
    except (aiohttp.ClientError, TimeoutError, ValueError, KeyError, TypeError, StopIteration) as error:
        raise StartupError(f"No server lists a model at {shown_url} ({first_line(error)}). Check --url.") from None
