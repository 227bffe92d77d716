"""Offline inference: `LLM` runs batches on an engine in this process, with vLLM's interface."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from os import PathLike, fspath
from typing import Any, NamedTuple, TypeVar

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton.engine_args import EngineArgs
from baton.offline_engine import OfflineEngine
from baton.outputs import (
    BeamSearchOutput,
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    RequestOutputBuilder,
    ScoringOutput,
    beam_search_output,
)
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import DEFAULT_MODEL
from common_engine.engine_builder import load_engine
from common_engine.frontend.beam_search import BeamSearch, BeamSearchParams
from common_engine.frontend.chat.renderer import Chat
from common_engine.frontend.grammar.checker import GrammarChecker
from common_engine.frontend.input_processor import EnginePrompt, InputProcessor
from common_engine.frontend.model_tasks import ModelTask
from common_engine.frontend.multimodal.urls import UrlsNeeded, fetch_urls
from common_engine.frontend.output.choice import PLAIN_TEXT
from common_engine.frontend.output.parser import OutputStructure
from common_engine.frontend.pooling import PoolingParams, PoolingPrompt, Vector
from common_engine.protocol.events import Pooled, Token
from common_engine.protocol.params import SEED_BITS, SamplingParams
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError, brief

# A prompt is text, token ids, or a mapping with `prompt` or `prompt_token_ids` and perhaps `cache_salt` and
# `multi_modal_data`.
Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
# This is the name of one of `lora_modules`, or one name for each prompt. None selects the base model.
Adapters = str | Sequence[str | None] | None
Params = SamplingParams | Sequence[SamplingParams] | None
T = TypeVar("T")

# A step looks at every waiting request, so a large corpus is given to the engine this many at a time.
_POOLING_BATCH_SIZE = 512


class _TokenizedPrompt(NamedTuple):
    text: str | None
    engine_prompt: EnginePrompt
    cache_salt: str | None = None
    structure: OutputStructure = PLAIN_TEXT


class _Input(NamedTuple):
    """A prompt that is ready for the engine."""

    text: str | None
    request: Request
    structure: OutputStructure


class LLM:
    """`settings` are the engine's flags or vLLM's, with underscores: `dtype`, `kv_cache_size` and so on."""

    def __init__(self, model: str | PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        checked = EngineArgs.from_keywords({"model": fspath(model), **settings})
        checkpoint = Checkpoint.open(checked)
        self._input_processor = InputProcessor(checkpoint, checked)
        self._engine = load_engine(checked, checkpoint)
        self._settings = checked
        self._checkpoint = checkpoint
        self._input_processors_by_template: dict[str | None, InputProcessor] = {None: self._input_processor}
        self._seeds = checked.seed_generator()
        self._offline = OfflineEngine(self._engine, checked)
        weakref.finalize(self, self._engine.workers.close)
        self._request_ids = itertools.count()
        self._lock = threading.Lock()

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._input_processor.sampling_defaults.params)

    def get_tokenizer(self) -> Any:
        """Returns the model's tokeniser, as transformers loads it."""
        return self._input_processor.tokenizer.pretrained

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Returns one result for each prompt, in order. If any prompt is invalid, none is run."""
        tokenized = self._tokenize_all(prompts, may_truncate=_may_truncate(sampling_params))
        inputs = self._process(tokenized, sampling_params, priority, lora_request)
        return self._generate(inputs, show_progress=use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Generates the assistant's next message for one conversation, or for each of a list of them."""
        self._input_processor.check_task("generate")
        input_processor = self._input_processor_for(chat_template)
        conversations: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        prompts = []
        for conversation in conversations:
            chat = Chat(
                messages=conversation,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                variables=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            rendered = input_processor.render_chat(chat)
            encode = functools.partial(
                input_processor.encode_chat, rendered, self._engine.limits, may_truncate=_may_truncate(sampling_params)
            )
            prompts.append(
                _TokenizedPrompt(rendered.text, self._with_urls_fetched(encode), structure=rendered.structure)
            )
        inputs = self._process(prompts, sampling_params, priority=None, lora_request=lora_request)
        return self._generate(inputs, show_progress=use_tqdm)

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        lora_request: Adapters = None,
    ) -> list[BeamSearchOutput]:
        """Returns one result for each prompt, in order."""
        if not isinstance(params, BeamSearchParams):
            raise TypeError(f"params must be a baton.BeamSearchParams, not {brief(params)}.")
        if not self._engine.config.enable_prefix_caching:
            raise RequestError("Beam search needs prefix caching. Drop enable_prefix_caching=False.")
        sampling_params = SamplingParams(
            n=params.beam_width,
            max_tokens=params.max_tokens,
            ignore_eos=params.ignore_eos,
            include_stop_str_in_output=params.include_stop_str_in_output,
        )
        inputs = self._process(self._tokenize_all(prompts), sampling_params, priority=None, lora_request=lora_request)
        groups = self._groups_that_fit([each.request for each in inputs], params)
        searches = [BeamSearch(group, params.length_penalty, width_param="beam_width") for group in groups]
        with self._lock, _progress_bar(len(inputs), is_shown=use_tqdm) as advance_progress:
            for search in searches:
                while not search.is_finished:
                    tokens: list[Token] = []
                    self._offline.run(dict(enumerate(request for _, request in search.step_requests())), tokens.append)
                    search.advance(sorted(tokens, key=lambda token: token.request_id))
                advance_progress(len(search.prompts))
        all_beams = [beams for search in searches for beams in search.prompts]
        return [
            beam_search_output(beams, each.text, self._input_processor.tokenizer)
            for beams, each in zip(all_beams, inputs, strict=True)
        ]

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: str | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Returns the embedding of each prompt, in order."""
        params = self._pooling_params("embed", pooling_params, truncate_prompt_tokens)
        tokenized = self._tokenize_for_pooling(prompts, params)
        results = self._pool(tokenized, lora_request, show_progress=use_tqdm)
        embeddings = (self._input_processor.pooling.embedding(pooled, params).tolist() for pooled in results)
        return self._pooling_outputs(map(EmbeddingOutput, embeddings), tokenized)

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: str | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Returns the probabilities of the labels for each prompt, in order."""
        params = self._pooling_params("classify", pooling_params, truncate_prompt_tokens)
        tokenized = self._tokenize_for_pooling(prompts, params)
        results = self._pool(tokenized, lora_request, show_progress=use_tqdm)
        probabilities = (self._input_processor.pooling.probabilities(logits, params) for logits in results)
        return self._pooling_outputs(map(ClassificationOutput, probabilities), tokenized)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: str | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores each document against the one query, or against the query at the same index."""
        params = self._pooling_params("score", pooling_params, truncate_prompt_tokens)
        queries, documents = ([side] if isinstance(side, str) else list(side) for side in (queries, documents))
        if not all(isinstance(text, str) for text in (*queries, *documents)):
            raise RequestError("Each query and each document must be text.")
        pooling = self._input_processor.pooling
        tokenized = pooling.tokenize_pairs(queries, documents, params, self._engine.limits)
        scores = pooling.scores(self._pool(tokenized, lora_request, show_progress=use_tqdm), len(documents), params)
        return self._pooling_outputs(map(ScoringOutput, scores), tokenized[-len(documents) :])

    def _input_processor_for(self, chat_template: str | None) -> InputProcessor:
        if chat_template not in self._input_processors_by_template:
            settings = dataclasses.replace(self._settings, chat_template=chat_template)
            self._input_processors_by_template[chat_template] = InputProcessor(self._checkpoint, settings)
        return self._input_processors_by_template[chat_template]

    def _groups_that_fit(self, requests: list[Request], params: BeamSearchParams) -> list[list[Request]]:
        """Between steps a beam's blocks are only cached, so too many searches at once would evict each other's."""
        num_beam_tokens = params.beam_width * (params.max_tokens + self._engine.config.kv_cache.block_size)
        groups: list[list[Request]] = []
        num_free_tokens = 0
        for request in requests:
            num_tokens = request.num_prompt_tokens + num_beam_tokens
            if num_tokens > num_free_tokens:
                groups.append([])
                num_free_tokens = self._engine.limits.kv_cache_tokens
            groups[-1].append(request)
            num_free_tokens -= num_tokens
        return groups

    def _tokenize_all(self, prompts: Any, *, may_truncate: bool = False) -> list[_TokenizedPrompt]:
        self._input_processor.check_task(
            "transcription" if "transcription" in self._input_processor.tasks else "generate"
        )
        return [self._tokenize(prompt, may_truncate=may_truncate) for prompt in _each_prompt(prompts)]

    def _tokenize(self, prompt: Any, *, may_truncate: bool) -> _TokenizedPrompt:
        fields = _prompt_fields(prompt, other_keys=("cache_salt", "multi_modal_data"))
        content = _text_or_token_ids(fields)
        media = fields.get("multi_modal_data") or {}
        if not isinstance(media, Mapping) or set(media) not in (set(), {"image"}, {"audio"}):
            raise RequestError("multi_modal_data must be a dict with either an image or audio.", "multi_modal_data")
        if "image" in media:
            engine_prompt = self._prompt_with_images(content, media["image"])
        elif "audio" in media:
            engine_prompt = self._prompt_with_audio(content, media["audio"])
        elif isinstance(content, str):
            engine_prompt = self._input_processor.encode_text(content, self._engine.limits, may_truncate=may_truncate)
        else:
            engine_prompt = EnginePrompt(content)
        return _TokenizedPrompt(fields.get("prompt"), engine_prompt, cache_salt=fields.get("cache_salt"))

    def _token_ids(self, content: str | list[int], *, add_special_tokens: bool) -> list[int]:
        if isinstance(content, str):
            return self._input_processor.encode(content, self._engine.limits, add_special_tokens=add_special_tokens)
        return content

    def _prompt_with_images(self, content: str | list[int], given: Any) -> EnginePrompt:
        if not isinstance(content, str):
            raise RequestError("A prompt with images must be text, and not token ids.", "prompt")
        images = given if isinstance(given, list | tuple) else [given]
        encode = functools.partial(
            self._input_processor.encode_with_images, content, images, self._engine.limits, add_special_tokens=True
        )
        return self._with_urls_fetched(encode)

    def _prompt_with_audio(self, content: str | list[int], audio: Any) -> EnginePrompt:
        self._input_processor.check_task("transcription")
        # The prompt is the decoder's, and has Whisper's special tokens already.
        token_ids = self._token_ids(content, add_special_tokens=False)
        return EnginePrompt(token_ids, (self._input_processor.speech.media_item_of_clip(audio),))

    def _process(
        self,
        prompts: list[_TokenizedPrompt],
        sampling_params: Params,
        priority: Sequence[int] | None,
        lora_request: Adapters,
    ) -> list[_Input]:
        if not sampling_params:
            sampling_params = self.get_default_sampling_params()
        all_params = _one_per_prompt("sampling_params", sampling_params, len(prompts))
        priorities = _one_per_prompt("priority", 0 if priority is None else priority, len(prompts))
        adapters = _one_per_prompt("lora_request", lora_request, len(prompts))
        inputs = []
        for index, prompt in enumerate(prompts):
            if not isinstance(all_params[index], SamplingParams):
                raise TypeError(f"sampling_params must be a baton.SamplingParams, not {brief(all_params[index])}.")
            processed = self._input_processor.process(
                [prompt.engine_prompt],
                all_params[index],
                self._engine.limits,
                structure=prompt.structure,
                priority=priorities[index],
                cache_salt=prompt.cache_salt,
                adapter=self._adapter_digest(adapters[index]),
                default_seed=self._seeds.getrandbits(SEED_BITS),
            )
            definition = self._grammar_checker.check(processed.grammar) if processed.grammar else ""
            (request,) = processed.with_grammar(definition)
            inputs.append(_Input(prompt.text, request, processed.structure))
        return inputs

    def _adapter_digest(self, name: Any) -> str:
        digests = self._engine.limits.adapters
        if name is None:
            return ""
        if not isinstance(name, str) or name not in digests:
            known = ", ".join(digests) or "there are none"
            raise RequestError(f"{brief(name)} is not a name in lora_modules ({known}).", "lora_request")
        return digests[name]

    @functools.cached_property
    def _grammar_checker(self) -> GrammarChecker:
        return GrammarChecker(self._input_processor.tokenizer)

    def _generate(self, inputs: list[_Input], *, show_progress: bool) -> list[RequestOutput]:
        requests = {}
        builders = {}
        for text, request, structure in inputs:
            request_id = next(self._request_ids)
            requests[request_id] = request
            builders[request_id] = RequestOutputBuilder(
                request_id, request, prompt=text, tokenizer=self._input_processor.tokenizer, structure=structure
            )
        with self._lock, _progress_bar(len(inputs), is_shown=show_progress) as advance_progress:

            def on_token(token: Token) -> None:
                builder = builders[token.request_id]
                if builder.add_token(token):
                    # The engine does not know of stop strings, so it might go on with the choice.
                    self._engine.abort_request(token.request_id, token.choice)
                    if builder.output.finished:
                        advance_progress(1)

            self._offline.run(requests, on_token)
        return [builder.output for builder in builders.values()]

    def _pooling_params(
        self, task: ModelTask, given: PoolingParams | None, truncate_prompt_tokens: int | None
    ) -> PoolingParams:
        self._input_processor.check_task(task)
        params = PoolingParams() if given is None else given
        if not isinstance(params, PoolingParams):
            raise TypeError(f"pooling_params must be a baton.PoolingParams, not {brief(params)}.")
        if truncate_prompt_tokens is not None:
            params = dataclasses.replace(params, truncate_prompt_tokens=truncate_prompt_tokens)
        self._input_processor.pooling.check_params(params, self._engine.limits)
        return params

    def _tokenize_for_pooling(self, prompts: Any, params: PoolingParams) -> list[PoolingPrompt]:
        inputs = [_text_or_token_ids(_prompt_fields(prompt, other_keys=())) for prompt in _each_prompt(prompts)]
        return self._input_processor.pooling.tokenize_all(inputs, params, self._engine.limits)

    def _pool(self, prompts: list[PoolingPrompt], lora_request: str | None, *, show_progress: bool) -> list[Vector]:
        adapter = self._adapter_digest(lora_request)
        pooling = self._input_processor.pooling
        limits = self._engine.limits
        requests = [pooling.request(prompt, limits, priority=0, cache_salt="", adapter=adapter) for prompt in prompts]
        results: dict[int, Vector] = {}
        with self._lock, _progress_bar(len(prompts), is_shown=show_progress) as advance_progress:

            def on_pooled(pooled: Pooled) -> None:
                results[pooled.request_id] = pooled.values
                advance_progress(1)

            for start in range(0, len(requests), _POOLING_BATCH_SIZE):
                self._offline.run(dict(enumerate(requests[start : start + _POOLING_BATCH_SIZE], start)), on_pooled)
        return [results[index] for index in range(len(requests))]

    def _pooling_outputs(self, outputs: Iterable[T], prompts: list[PoolingPrompt]) -> list[PoolingRequestOutput[T]]:
        return [
            PoolingRequestOutput(str(next(self._request_ids)), output, list(prompt.token_ids))
            for output, prompt in zip(outputs, prompts, strict=True)
        ]

    def _with_urls_fetched(self, encode: Callable[..., EnginePrompt]) -> EnginePrompt:
        try:
            return encode()
        except UrlsNeeded as needed:
            # The caller's thread may run an event loop already, as in a notebook.
            with ThreadPoolExecutor(1) as thread:
                fetched = thread.submit(asyncio.run, fetch_urls(needed.urls, self._settings)).result()
        return encode(fetched=fetched)


def _may_truncate(sampling_params: Params) -> bool:
    all_params = sampling_params if isinstance(sampling_params, Sequence) else [sampling_params]
    return any(getattr(params, "truncate_prompt_tokens", None) for params in all_params)


def _each_prompt(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    items = list(prompts)
    # A list of numbers holds the token ids of one prompt.
    return [items] if items and isinstance(items[0], Integral) else items


def _prompt_fields(prompt: Any, other_keys: Collection[str]) -> Mapping[str, Any]:
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {key: prompt}
    has_content = isinstance(fields.get("prompt_token_ids"), Iterable) or isinstance(fields.get("prompt"), str)
    known_keys = ["prompt", "prompt_token_ids", *other_keys]
    if unknown_keys := fields.keys() - known_keys:
        message = f"A prompt has the key {brief(unknown_keys.pop())}, and may have only {', '.join(known_keys)}."
        raise RequestError(message, "prompt")
    if not has_content:
        raise RequestError(f"A prompt is text, token ids, or a dict with one of them, not {brief(prompt)}.", "prompt")
    return fields


def _text_or_token_ids(fields: Mapping[str, Any]) -> str | list[int]:
    given_ids = fields.get("prompt_token_ids")
    if not isinstance(given_ids, Iterable):
        return str(fields["prompt"])
    return [int(token_id) if isinstance(token_id, np.integer) else token_id for token_id in given_ids]


def _one_per_prompt(param: str, given: Any, num_prompts: int) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * num_prompts
    if len(given) != num_prompts:
        raise RequestError(f"There are {num_prompts} prompts but {len(given)} values of {param}.", param)
    return list(given)


@contextlib.contextmanager
def _progress_bar(total: int, *, is_shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar by a number of prompts."""
    columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
    with Progress(*columns, console=Console(stderr=True), disable=not is_shown) as progress:
        yield functools.partial(progress.advance, progress.add_task("Processing", total=total))
