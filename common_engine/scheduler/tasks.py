"""A subclass of `Sequence` for each task, which says what its computed tokens yield."""

from typing import Any

from common_engine.protocol.events import BlocksReady, Event, FinishReason, Logprobs, Pooled, Token
from common_engine.protocol.request import Request, Task
from common_engine.scheduler.output import Chunk, ChunkOutput, PromptLogprobsRange, SampledToken, SequenceId
from common_engine.scheduler.sequence import Sequence, SequenceStatus


class PrefillSequence(Sequence):
    """It computes a prompt for a decode node, and offers the blocks as they fill."""

    is_for_transfer = True
    __slots__ = ()

    @property
    def num_reusable_blocks(self) -> int:
        return len(self.token_ids) // self._block_size

    def _request_outputs(self, chunk: Chunk) -> None:
        """Only the KV is needed."""

    def start_running(self) -> tuple[list[Event], SequenceStatus]:
        return self._offer_blocks() if self.num_computed_tokens else super().start_running()

    def process_output(self, output: ChunkOutput) -> tuple[list[Event], SequenceStatus]:
        return self._offer_blocks()

    def _offer_blocks(self) -> tuple[list[Event], SequenceStatus]:
        num_blocks = self.num_computed_tokens // self._block_size
        is_last = num_blocks == self.num_reusable_blocks
        block_ids, keys = self._kv_cache.blocks_to_transfer(
            self.blocks, self.block_keys, num_blocks, with_windows=is_last
        )
        offer = BlocksReady(self.request_id, block_ids, keys, self.num_cached_tokens, is_last, self.queue_seconds or 0)
        return [offer], SequenceStatus.PINNED if is_last else SequenceStatus.RUNNING


class GenerateSequence(Sequence):
    """It samples a token whenever all its tokens are computed."""

    __slots__ = ("_params", "_prompt_logprobs", "_stop_token_ids", "_wants_prompt_logprobs")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._params = self.data.params
        self._stop_token_ids = frozenset(self._params.stop_token_ids or ())
        self._prompt_logprobs: list[Logprobs] = []
        # The choices share a prompt, so only the first reports its logprobs, with its first token.
        is_first = self.id.choice == 0 and len(self.token_ids) == self.num_prompt_tokens
        self._wants_prompt_logprobs = is_first and self._params.prompt_logprobs is not None

    @property
    def num_reusable_blocks(self) -> int:
        num_tokens = len(self._prompt_logprobs) if self._lacks_prompt_logprobs else len(self.token_ids) - 1
        return num_tokens // self._block_size

    @property
    def _num_cached_padding_tokens(self) -> int:
        """The padding after an encoder's input is no part of the prompt that the client sent."""
        if self.layout is None or not self.num_cached_tokens:
            return 0
        return self.layout.decoder_start - self.layout.encoder_len

    @property
    def _lacks_prompt_logprobs(self) -> bool:
        return self._wants_prompt_logprobs and len(self._prompt_logprobs) < self.num_prompt_tokens - 1

    def _request_outputs(self, chunk: Chunk) -> None:
        end = self.num_scheduled_tokens
        if end >= len(self.token_ids):
            chunk.samples = True
            if self._async_scheduling and end + 1 - self.num_prompt_tokens != self._params.max_tokens:
                self._num_placeholders += 1
        if chunk.start < self.num_prompt_tokens and self._lacks_prompt_logprobs:
            first = max(chunk.start, len(self._prompt_logprobs))
            targets = self.token_ids[first + 1 : min(end + 1, self.num_prompt_tokens)]
            if targets:
                num_top = self._params.prompt_logprobs or 0
                chunk.prompt_logprobs = PromptLogprobsRange(first - chunk.start, targets, num_top)

    def process_output(self, output: ChunkOutput) -> tuple[list[Event], SequenceStatus]:
        if output.prompt_logprobs:
            self._prompt_logprobs += output.prompt_logprobs
        if output.sampled and self._num_placeholders:
            self._num_placeholders -= 1
        tokens: list[Event] = []
        for sampled in output.sampled:
            if tokens:
                # The previous token was an accepted draft, so its KV is in place already. The KV of rejected drafts
                # lies past the computed tokens, and will be overwritten.
                self.num_scheduled_tokens += 1
                self._state_slot += 1
                self.mark_computed(self.num_computed_tokens + 1)
            token = self._append(sampled)
            tokens.append(token)
            if token.finish_reason:
                return tokens, SequenceStatus.FINISHED
        return tokens, self.status

    def _append(self, sampled: SampledToken) -> Token:
        self.token_ids.append(sampled.token_id)
        num_output_tokens = len(self.token_ids) - self.num_prompt_tokens
        finish_reason: FinishReason | None = None
        if sampled.token_id in self._stop_token_ids:
            finish_reason = "stop"
        elif num_output_tokens == self._params.max_tokens:
            finish_reason = "length"
        token = Token(self.request_id, self.id.choice, sampled.token_id, sampled.logprobs, finish_reason)
        if num_output_tokens == 1:
            token.cached_tokens = self.num_cached_tokens - self._num_cached_padding_tokens
            token.prompt_logprobs = self._prompt_logprobs if self._wants_prompt_logprobs else None
            token.queue_seconds = self.queue_seconds or 0
        return token


class PoolingSequence(Sequence):
    """It yields one vector, once its whole prompt is computed. An encoder's blocks are only scratch space."""

    __slots__ = ("_pooling",)

    def __init__(self, sequence_id: SequenceId, request: Request, *args: Any, **kwargs: Any) -> None:
        super().__init__(sequence_id, request, *args, **kwargs)
        assert request.pooling
        self._pooling = request.pooling

    @property
    def num_reusable_blocks(self) -> int:
        return 0 if self._pooling.is_bidirectional else self._pooling.start // self._block_size

    @property
    def block_keys(self) -> list[bytes]:
        return [] if self._pooling.is_bidirectional else super().block_keys

    def mark_computed(self, num_tokens: int) -> None:
        if self._pooling.is_bidirectional:
            self.num_computed_tokens = num_tokens
        else:
            super().mark_computed(num_tokens)

    def _request_outputs(self, chunk: Chunk) -> None:
        if chunk.end == len(self.token_ids):
            chunk.pooled_tokens = range(self._pooling.start - chunk.start, self._pooling.end - chunk.start)

    def process_output(self, output: ChunkOutput) -> tuple[list[Event], SequenceStatus]:
        if output.pooled is None:
            return [], self.status
        pooled = Pooled(self.request_id, output.pooled, self.num_cached_tokens, self.queue_seconds or 0)
        return [pooled], SequenceStatus.FINISHED


SEQUENCE_CLASSES: dict[Task, type[Sequence]] = {
    Task.GENERATE: GenerateSequence,
    Task.PREFILL: PrefillSequence,
    Task.EMBED: PoolingSequence,
    Task.CLASSIFY: PoolingSequence,
}
