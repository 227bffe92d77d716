"""Offline inference: `LLM` runs batches on an engine in this process, with vLLM's interface."""

import contextlib
import dataclasses
import functools
import itertools
import json
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton.outputs import BeamSearchOutput, RequestOutput, RequestOutputBuilder, beam_search_output
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import DEFAULT_MODEL, ChatTemplateSettings, EngineSettings
from common_engine.config.fields import unknown_setting
from common_engine.engine_builder import load_engine
from common_engine.frontend.beam_search import BeamSearch, BeamSearchParams
from common_engine.frontend.chat.renderer import Chat
from common_engine.frontend.grammar.checker import GrammarChecker
from common_engine.frontend.input_processor import InputProcessor
from common_engine.frontend.output.choice import PLAIN_TEXT
from common_engine.frontend.output.parser import OutputStructure
from common_engine.protocol.events import Event, Failure, LoadAdapter, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError, brief

# A prompt is text, token ids, or a mapping with `prompt` or `prompt_token_ids` and perhaps `cache_salt`.
Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
# This is the name of one of `lora_modules`, or one name for each prompt. None selects the base model.
Adapters = str | Sequence[str | None] | None
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LlmSettings(ChatTemplateSettings, EngineSettings):
    pass


class _TokenizedPrompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    cache_salt: str | None = None
    structure: OutputStructure = PLAIN_TEXT


class _Input(NamedTuple):
    """A prompt that is ready for the engine."""

    text: str | None
    request: Request
    structure: OutputStructure


class LLM:
    """`settings` are the engine's flags, with underscores: `dtype`, `kv_cache_size` and so on."""

    def __init__(self, model: str | PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        known = [field.name for field in dataclasses.fields(_LlmSettings)]
        for name in settings.keys() - known:
            raise TypeError(unknown_setting(name, known))
        if isinstance(settings.get("hf_overrides"), Mapping):
            settings["hf_overrides"] = json.dumps(dict(settings["hf_overrides"]))
        checked = _LlmSettings(model=fspath(model), **settings)
        checkpoint = Checkpoint.open(checked)
        self._input_processor = InputProcessor.of(checkpoint, checked)
        self._engine = load_engine(checked, checkpoint)
        weakref.finalize(self, self._engine.workers.close)
        self._request_ids = itertools.count()
        self._lock = threading.Lock()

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
        inputs = self._process(self._tokenize_all(prompts), sampling_params, priority, lora_request)
        return self._generate(inputs, show_progress=use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Generates the assistant's next message for one conversation, or for each of a list of them."""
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
            rendered = self._input_processor.render_chat(chat)
            token_ids = self._input_processor.encode_chat(rendered, self._engine.limits)
            prompts.append(_TokenizedPrompt(rendered.text, token_ids, structure=rendered.structure))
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
                    self._run_engine(dict(enumerate(request for _, request in search.step_requests())), tokens.append)
                    search.advance(sorted(tokens, key=lambda token: token.request_id))
                advance_progress(len(search.prompts))
        all_beams = [beams for search in searches for beams in search.prompts]
        return [
            beam_search_output(beams, each.text, self._input_processor.tokenizer)
            for beams, each in zip(all_beams, inputs, strict=True)
        ]

    def _groups_that_fit(self, requests: list[Request], params: BeamSearchParams) -> list[list[Request]]:
        """Between steps a beam's blocks are only cached, so too many searches at once would evict each other's."""
        num_beam_tokens = params.beam_width * (params.max_tokens + self._engine.config.kv_cache.block_size)
        groups: list[list[Request]] = []
        num_free_tokens = 0
        for request in requests:
            num_tokens = len(request.prompt) + num_beam_tokens
            if num_tokens > num_free_tokens:
                groups.append([])
                num_free_tokens = self._engine.limits.kv_cache_tokens
            groups[-1].append(request)
            num_free_tokens -= num_tokens
        return groups

    def _tokenize_all(self, prompts: Any) -> list[_TokenizedPrompt]:
        if isinstance(prompts, str | Mapping):
            return [self._tokenize(prompts)]
        items = list(prompts)
        if items and isinstance(items[0], Integral):  # These are the token ids of one prompt.
            return [self._tokenize(items)]
        return [self._tokenize(item) for item in items]

    def _tokenize(self, prompt: Any) -> _TokenizedPrompt:
        key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
        fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {key: prompt}
        text = fields.get("prompt")
        given_ids = fields.get("prompt_token_ids")
        has_known_keys = fields.keys() <= {"prompt", "prompt_token_ids", "cache_salt"}
        if has_known_keys and isinstance(given_ids, Iterable):
            token_ids = [int(token_id) if isinstance(token_id, np.integer) else token_id for token_id in given_ids]
        elif has_known_keys and isinstance(text, str):
            token_ids = self._input_processor.encode(text, self._engine.limits)
        else:
            message = f"A prompt is text, token ids, or a dict with one of them, not {brief(prompt)}."
            raise RequestError(message, "prompt")
        return _TokenizedPrompt(text, token_ids, cache_salt=fields.get("cache_salt"))

    def _process(
        self,
        prompts: list[_TokenizedPrompt],
        sampling_params: Params,
        priority: Sequence[int] | None,
        lora_request: Adapters,
    ) -> list[_Input]:
        if not sampling_params:
            sampling_params = SamplingParams(**self._input_processor.sampling_defaults)
        all_params = _one_per_prompt("sampling_params", sampling_params, len(prompts))
        priorities = _one_per_prompt("priority", 0 if priority is None else priority, len(prompts))
        adapters = _one_per_prompt("lora_request", lora_request, len(prompts))
        inputs = []
        for index, prompt in enumerate(prompts):
            if not isinstance(all_params[index], SamplingParams):
                raise TypeError(f"sampling_params must be a baton.SamplingParams, not {brief(all_params[index])}.")
            processed = self._input_processor.process(
                [prompt.token_ids],
                all_params[index],
                self._engine.limits,
                structure=prompt.structure,
                priority=priorities[index],
                cache_salt=prompt.cache_salt,
                adapter=self._adapter_digest(adapters[index]),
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

            self._run_engine(requests, on_token)
        return [builder.output for builder in builders.values()]

    def _run_engine(self, requests: dict[int, Request], on_token: Callable[[Token], None]) -> None:
        """Steps the engine until these requests, whose ids are the keys, have finished."""
        engine = self._engine

        def on_events(events: list[Event]) -> None:
            for event in events:
                if isinstance(event, Failure):
                    error_type = RuntimeError if event.status >= 500 else RequestError
                    raise error_type(event.message)
                if isinstance(event, LoadAdapter):
                    engine.finish_lora_load(event, engine.load_lora(event))
                else:
                    assert isinstance(event, Token)
                    on_token(event)

        try:
            for request_id, request in requests.items():
                matchers = engine.grammar_compiler.matchers(request.grammar, len(request.choices))
                engine.add_request(request_id, request, matchers=matchers)
            while engine.step(on_events):
                pass
        except BaseException:
            # Ctrl-C can strike in the middle of the scheduler's bookkeeping, so the engine starts afresh.
            engine.reset()
            raise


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
        yield functools.partial(progress.advance, progress.add_task("Generating", total=total))
