"""Offline batches, in this process."""

import dataclasses
import itertools
import threading
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton.outputs import CompletionOutput, RequestOutput, by_token
from common_engine.checkpoint import Checkpoint
from common_engine.config import DEFAULT_MODEL, EngineSettings
from common_engine.errors import RequestError, brief
from common_engine.loader import load_engine
from common_engine.protocol.events import Event, Failure, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.scheduling.scheduler import Scheduler
from common_engine.settings import unknown_setting
from common_engine.text.choice import ChoiceReader
from common_engine.text.frontend import Frontend
from common_engine.text.tokenizer import Tokenizer

# Text, token ids, or a mapping with `prompt` or `prompt_token_ids` and perhaps `cache_salt`.
Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """One engine. `settings` are the engine's flags, with underscores: `dtype`, `kv_cache_size` and so on."""

    def __init__(self, model: str | PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        known = [field.name for field in dataclasses.fields(EngineSettings)]
        for name in settings.keys() - known:
            raise TypeError(unknown_setting(name, known))
        engine_settings = EngineSettings(model=fspath(model), **settings)
        checkpoint = Checkpoint.open(engine_settings)
        self._engine = load_engine(engine_settings, checkpoint)
        self._frontend = Frontend(checkpoint)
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
        if isinstance(batch, str | Mapping) or ((batch := list(batch)) and isinstance(batch[0], int)):
            batch = [batch]
        params = self._one_each("sampling_params", sampling_params or self._default_params(), len(batch))
        priorities = self._one_each("priority", 0 if priority is None else priority, len(batch))
        return self._run([self._prepare(*each) for each in zip(batch, params, priorities, strict=True)], use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them."""
        batch: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        texts = [self._frontend.render_chat(each, add_generation_prompt=add_generation_prompt) for each in batch]
        ids = [self._frontend.encode(text, self._engine.limits, add_special_tokens=False) for text in texts]
        prompts = [{"prompt": text, "prompt_token_ids": tokens} for text, tokens in zip(texts, ids, strict=True)]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def _default_params(self) -> SamplingParams:
        return SamplingParams(**self._frontend.sampling_defaults)

    @staticmethod
    def _one_each(name: str, given: Any, count: int) -> list[Any]:
        values = list(given) if isinstance(given, Sequence) else [given] * count
        if len(values) != count:
            raise RequestError(f"There are {count} prompts but {len(values)} values of {name}.", name)
        return values

    def _prepare(self, prompt: Prompt, params: SamplingParams, priority: int) -> "_Pending":
        if not isinstance(params, SamplingParams):
            raise TypeError(f"sampling_params must be a baton.SamplingParams, not {brief(params)}.")
        fields: Mapping[str, Any] = (
            prompt
            if isinstance(prompt, Mapping)
            else {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        )
        text, tokens, limits = fields.get("prompt"), fields.get("prompt_token_ids"), self._engine.limits
        if fields.keys() - {"prompt", "prompt_token_ids", "cache_salt"} or not (
            isinstance(tokens, Sequence) or isinstance(text, str)
        ):
            raise RequestError(
                f"A prompt is text, token ids, or a dict with one of them, not {brief(prompt)}.", "prompt"
            )
        tokens = self._frontend.encode(str(text), limits) if tokens is None else list(tokens)
        request = self._frontend.request(tokens, params, limits, priority=priority, cache_salt=fields.get("cache_salt"))
        return _Pending(next(self._ids), text, request, self._frontend.tokenizer)

    def _run(self, batch: list["_Pending"], show_progress: bool) -> list[RequestOutput]:
        by_id = {pending.id: pending for pending in batch}
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with self._lock, Progress(*columns, console=Console(stderr=True), disable=not show_progress) as progress:
            bar, scheduler = progress.add_task("Generating", total=len(batch)), self._engine.scheduler

            def receive(events: list[Event]) -> None:
                for event in events:
                    if isinstance(event, Failure):
                        raise RuntimeError(event.message)
                    assert isinstance(event, Token)
                    if by_id[event.request_id].add(event):
                        scheduler.abort(event.request_id, event.choice)
                        progress.advance(bar, by_id[event.request_id].result.finished)

            try:
                for pending in batch:
                    scheduler.add(pending.id, pending.request)
                while self._engine.step(receive):
                    pass
            except BaseException:
                # Ctrl-C can strike in the middle of the scheduler's bookkeeping, so it starts afresh.
                self._engine = dataclasses.replace(self._engine, scheduler=Scheduler(scheduler.config))
                raise
        return [pending.result for pending in batch]


class _Pending:
    """A request, and its result so far."""

    def __init__(self, request_id: int, text: str | None, request: Request, tokenizer: Tokenizer) -> None:
        assert request.params
        self.id = request_id
        self.request = request
        self._tokenizer = tokenizer
        self._readers = [ChoiceReader(tokenizer, request) for _ in range(request.params.n)]
        outputs = [CompletionOutput(index) for index in range(request.params.n)]
        self.result = RequestOutput(str(request_id), text, request.prompt, outputs)

    def add(self, token: Token) -> bool:
        """Returns whether the token ends its choice."""
        piece, output = self._readers[token.choice].read(token), self.result.outputs[token.choice]
        output.text += piece.text
        output.token_ids.append(token.token)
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
