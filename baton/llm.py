"""Offline batches, in this process."""

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton.outputs import CompletionOutput, RequestOutput, by_token
from common_engine.checkpoint import Checkpoint
from common_engine.config import DEFAULT_MODEL, EngineSettings, TextSettings
from common_engine.errors import RequestError, brief
from common_engine.loader import load_engine
from common_engine.protocol.events import Event, Failure, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.settings import unknown_setting
from common_engine.text.answer import Answer, AnswerShape, Part
from common_engine.text.chat import Chat
from common_engine.text.choice import PLAIN_TEXT, ChoiceReader
from common_engine.text.frontend import Frontend
from common_engine.text.tokenizer import Tokenizer

# Text, token ids, or a mapping with `prompt` or `prompt_token_ids` and perhaps `cache_salt`.
Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LlmSettings(TextSettings, EngineSettings):
    pass


class _Prompt(NamedTuple):
    text: str | None
    tokens: list[int]
    cache_salt: str | None = None
    shape: AnswerShape = PLAIN_TEXT


class LLM:
    """One engine. `settings` are the engine's flags, with underscores: `dtype`, `kv_cache_size` and so on."""

    def __init__(self, model: str | PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        known = [field.name for field in dataclasses.fields(_LlmSettings)]
        for name in settings.keys() - known:
            raise TypeError(unknown_setting(name, known))
        checked = _LlmSettings(model=fspath(model), **settings)
        checkpoint = Checkpoint.open(checked)
        self._frontend = Frontend(checkpoint, checked.chat_template)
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
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is invalid, none is run."""
        batch: Any = prompts
        if isinstance(batch, str | Mapping) or ((batch := list(batch)) and isinstance(batch[0], Integral)):
            batch = [batch]
        return self._run(self._prepare(list(map(self._read_prompt, batch)), sampling_params, priority), use_tqdm)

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
        return self._run(self._prepare(prompts, sampling_params, None), use_tqdm)

    def _default_params(self) -> SamplingParams:
        return SamplingParams(**self._frontend.sampling_defaults)

    @staticmethod
    def _one_each(name: str, given: Any, count: int) -> list[Any]:
        values = list(given) if isinstance(given, Sequence) else [given] * count
        if len(values) != count:
            raise RequestError(f"There are {count} prompts but {len(values)} values of {name}.", name)
        return values

    def _read_prompt(self, prompt: Any) -> _Prompt:
        key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
        fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {key: prompt}
        text, tokens = fields.get("prompt"), fields.get("prompt_token_ids")
        is_known = fields.keys() <= {"prompt", "prompt_token_ids", "cache_salt"}
        if is_known and isinstance(tokens, Iterable):
            ids = [int(token) if isinstance(token, np.integer) else token for token in tokens]
            return _Prompt(text, ids, fields.get("cache_salt"))
        if is_known and isinstance(text, str):
            return _Prompt(text, self._frontend.encode(text, self._engine.limits), fields.get("cache_salt"))
        raise RequestError(f"A prompt is text, token ids, or a dict with one of them, not {brief(prompt)}.", "prompt")

    def _read_chat(self, chat: Chat) -> _Prompt:
        prompt = self._frontend.render_chat(chat)
        tokens = self._frontend.encode(prompt.text, self._engine.limits, add_special_tokens=False)
        return _Prompt(prompt.text, tokens, shape=prompt.shape)

    def _prepare(self, prompts: list[_Prompt], params: Params, priority: Sequence[int] | None) -> list["_Pending"]:
        frontend, batch = self._frontend, []
        all_params = self._one_each("sampling_params", params or self._default_params(), len(prompts))
        priorities = self._one_each("priority", 0 if priority is None else priority, len(prompts))
        for prompt, own, rank in zip(prompts, all_params, priorities, strict=True):
            if not isinstance(own, SamplingParams):
                raise TypeError(f"sampling_params must be a baton.SamplingParams, not {brief(own)}.")
            request = frontend.request(
                prompt.tokens, own, self._engine.limits, priority=rank, cache_salt=prompt.cache_salt
            )
            if grammar := frontend.grammar(own, prompt.shape):
                request = dataclasses.replace(request, grammar=frontend.grammar_checker.check(grammar))
                prompt = prompt._replace(shape=grammar.shape)
            batch.append(_Pending(next(self._ids), prompt, request, frontend.tokenizer))
        return batch

    def _run(self, batch: list["_Pending"], show_progress: bool) -> list[RequestOutput]:
        by_id = {pending.id: pending for pending in batch}
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with self._lock, Progress(*columns, console=Console(stderr=True), disable=not show_progress) as progress:
            bar, scheduler = progress.add_task("Generating", total=len(batch)), self._engine.scheduler

            def receive(events: list[Event]) -> None:
                for event in events:
                    if isinstance(event, Failure):
                        raise (RuntimeError if event.status >= 500 else RequestError)(event.message)
                    assert isinstance(event, Token)
                    if by_id[event.request_id].add(event):
                        scheduler.abort(event.request_id, event.choice)
                        progress.advance(bar, by_id[event.request_id].result.finished)

            try:
                for pending in batch:
                    guides = self._engine.guide_compiler.guides(pending.request.grammar, len(pending.result.outputs))
                    scheduler.add(pending.id, pending.request, guides=guides)
                while self._engine.step(receive):
                    pass
            except BaseException:
                # Ctrl-C can strike in the middle of the scheduler's bookkeeping, so it starts afresh.
                self._engine = self._engine.emptied()
                raise
        return [pending.result for pending in batch]


class _Pending:
    """A request, and its result so far."""

    def __init__(self, request_id: int, prompt: _Prompt, request: Request, tokenizer: Tokenizer) -> None:
        assert request.params
        self.id = request_id
        self.request = request
        self._tokenizer = tokenizer
        self._readers = [ChoiceReader(tokenizer, request, prompt.shape) for _ in range(request.params.n)]
        self._parts: list[list[Part]] = [[] for _ in self._readers]
        outputs = [CompletionOutput(index) for index in range(request.params.n)]
        self.result = RequestOutput(str(request_id), prompt.text, request.prompt, outputs)

    def add(self, token: Token) -> bool:
        """Returns whether the token ends its choice."""
        piece, output = self._readers[token.choice].read(token), self.result.outputs[token.choice]
        self._parts[token.choice] += piece.parts
        output.token_ids.append(token.token)
        if piece.finish_reason:
            answer = Answer.of(self._parts[token.choice])
            output.text, output.reasoning, output.tool_calls = answer.content, answer.reasoning or None, answer.calls
            output.finish_reason, output.stop_reason = piece.finish_reason, piece.stop_reason
        if token.logprobs:
            output.logprobs = output.logprobs or []
            output.logprobs.append(by_token(token.logprobs, self._tokenizer))
            output.cumulative_logprob = (output.cumulative_logprob or 0) + token.logprobs.logprob
        if token.prompt_logprobs is not None:
            self.result.prompt_logprobs = [None, *(by_token(entry, self._tokenizer) for entry in token.prompt_logprobs)]
        if token.choice == 0:
            self.result.num_cached_tokens += token.cached_tokens
        self.result.finished = all(reader.finished for reader in self._readers)
        return piece.finish_reason is not None
