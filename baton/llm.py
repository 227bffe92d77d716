"""Offline batches, in this process."""

import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from os import PathLike, fspath
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton.batches import search_beams, serve
from baton.outputs import BeamSearchOutput, RequestOutput
from baton.pending import Pending, ReadPrompt
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import DEFAULT_MODEL, EngineSettings, TextSettings
from common_engine.config.fields import unknown_setting
from common_engine.engine_builder import load_engine
from common_engine.frontend.beam_search import BeamSearch, BeamSearchParams
from common_engine.frontend.chat.renderer import Chat
from common_engine.frontend.grammar.checker import GrammarChecker
from common_engine.frontend.input_processor import InputProcessor
from common_engine.protocol.events import Token
from common_engine.protocol.params import SamplingParams
from common_engine.support.errors import RequestError, brief

# Text, token ids, or a mapping with `prompt` or `prompt_token_ids` and perhaps `cache_salt`.
Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
# The name of one of `lora_modules`, or one for each prompt. None is the base model.
Adapters = str | Sequence[str | None] | None
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LlmSettings(TextSettings, EngineSettings):
    pass


class LLM:
    """One engine. `settings` are the engine's flags, with underscores: `dtype`, `kv_cache_size` and so on."""

    def __init__(self, model: str | PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        known = [field.name for field in dataclasses.fields(_LlmSettings)]
        for name in settings.keys() - known:
            raise TypeError(unknown_setting(name, known))
        checked = _LlmSettings(model=fspath(model), **settings)
        checkpoint = Checkpoint.open(checked)
        self._frontend = InputProcessor(checkpoint, checked.chat_template)
        self._engine = load_engine(checked, checkpoint)
        weakref.finalize(self, self._engine.workers.close)
        self._ids = itertools.count()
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
        """One result for each prompt, in order. If any prompt is invalid, none is run."""
        return self._run(self._prepare(self._read_prompts(prompts), sampling_params, priority, lora_request), use_tqdm)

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
        """Answers one conversation, or a list of them."""
        batch: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        chat = partial(
            Chat,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            variables=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        prompts = [self._read_chat(chat(messages=conversation)) for conversation in batch]
        return self._run(self._prepare(prompts, sampling_params, None, lora_request), use_tqdm)

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        lora_request: Adapters = None,
    ) -> list[BeamSearchOutput]:
        """One result for each prompt, in order."""
        if not isinstance(params, BeamSearchParams):
            raise TypeError(f"params must be a baton.BeamSearchParams, not {brief(params)}.")
        if not self._engine.config.enable_prefix_caching:
            raise RequestError("Beam search needs prefix caching. Drop enable_prefix_caching=False.")
        fields = {name: getattr(params, name) for name in ("max_tokens", "ignore_eos", "include_stop_str_in_output")}
        batch = self._prepare(
            self._read_prompts(prompts), SamplingParams(n=params.beam_width, logprobs=0, **fields), None, lora_request
        )
        searches = [BeamSearch(pending.request, params.length_penalty, "beam_width") for pending in batch]
        with self._lock, _progress(len(searches), use_tqdm) as advance:
            search_beams(self._engine, searches, advance)
        return [pending.beams(search) for search, pending in zip(searches, batch, strict=True)]

    def _default_params(self) -> SamplingParams:
        return SamplingParams(**self._frontend.sampling_defaults)

    @staticmethod
    def _one_each(name: str, given: Any, count: int) -> list[Any]:
        values = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given] * count
        if len(values) != count:
            raise RequestError(f"There are {count} prompts but {len(values)} values of {name}.", name)
        return values

    def _digest_of(self, adapter: Any) -> str:
        known = self._engine.limits.adapters
        if adapter is not None and not (isinstance(adapter, str) and adapter in known):
            names = ", ".join(known) or "there are none"
            raise RequestError(f"{brief(adapter)} is not a name in lora_modules ({names}).", "lora_request")
        return known[adapter] if adapter else ""

    def _read_prompts(self, prompts: Any) -> list[ReadPrompt]:
        if isinstance(prompts, str | Mapping) or ((prompts := list(prompts)) and isinstance(prompts[0], Integral)):
            prompts = [prompts]
        return list(map(self._read_prompt, prompts))

    def _read_prompt(self, prompt: Any) -> ReadPrompt:
        key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
        fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {key: prompt}
        text = fields.get("prompt")
        tokens = fields.get("prompt_token_ids")
        is_known = fields.keys() <= {"prompt", "prompt_token_ids", "cache_salt"}
        if is_known and isinstance(tokens, Iterable):
            ids = [int(token) if isinstance(token, np.integer) else token for token in tokens]
            return ReadPrompt(text, ids, fields.get("cache_salt"))
        if is_known and isinstance(text, str):
            return ReadPrompt(text, self._frontend.encode(text, self._engine.limits), fields.get("cache_salt"))
        raise RequestError(f"A prompt is text, token ids, or a dict with one of them, not {brief(prompt)}.", "prompt")

    def _read_chat(self, chat: Chat) -> ReadPrompt:
        prompt = self._frontend.render_chat(chat)
        tokens = self._frontend.encode_chat(prompt, self._engine.limits)
        return ReadPrompt(prompt.text, tokens, shape=prompt.shape)

    def _prepare(
        self, prompts: list[ReadPrompt], params: Params, priority: Sequence[int] | None, adapters: Adapters
    ) -> list[Pending]:
        frontend = self._frontend
        batch = []
        all_params = self._one_each("sampling_params", params or self._default_params(), len(prompts))
        priorities = self._one_each("priority", 0 if priority is None else priority, len(prompts))
        digests = list(map(self._digest_of, self._one_each("lora_request", adapters, len(prompts))))
        for prompt, own, rank, adapter in zip(prompts, all_params, priorities, digests, strict=True):
            if not isinstance(own, SamplingParams):
                raise TypeError(f"sampling_params must be a baton.SamplingParams, not {brief(own)}.")
            request = frontend.request(
                prompt.tokens, own, self._engine.limits, priority=rank, cache_salt=prompt.cache_salt, adapter=adapter
            )
            if grammar := frontend.grammar(own, prompt.shape):
                request = dataclasses.replace(request, grammar=self._grammar_checker.check(grammar))
                prompt = prompt._replace(shape=grammar.shape)
            batch.append(Pending(next(self._ids), prompt, request, frontend.tokenizer))
        return batch

    @functools.cached_property
    def _grammar_checker(self) -> GrammarChecker:
        return GrammarChecker(self._frontend.tokenizer)

    def _run(self, batch: list[Pending], show_progress: bool) -> list[RequestOutput]:
        by_id = {pending.id: pending for pending in batch}
        with self._lock, _progress(len(batch), show_progress) as advance:

            def take(token: Token) -> None:
                if by_id[token.request_id].add(token):
                    self._engine.abort_request(token.request_id, token.choice)
                    advance(by_id[token.request_id].result.finished)

            serve(self._engine, {pending.id: pending.request for pending in batch}, take)
        return [pending.result for pending in batch]


@contextlib.contextmanager
def _progress(total: int, is_shown: bool) -> Iterator[Callable[[int], None]]:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not is_shown) as progress:
        yield partial(progress.advance, progress.add_task("Generating", total=total))
