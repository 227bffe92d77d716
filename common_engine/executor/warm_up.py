"""Dummy steps that compile every GPU kernel, capture every graph, and need as much memory as any real step can.

They write only to block 0, and cache nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

from common_engine.config import EngineSettings
from common_engine.config.model_config import ModelConfig
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.kv_cache.memory import BlockMemory
from common_engine.kv_cache.spec import count_recurrent_groups
from common_engine.protocol.params import MAX_LOGPROBS, SamplingParams
from common_engine.sampling.metadata import SamplingMetadataBuilder
from common_engine.scheduler.output import Chunk, PromptLogprobsRange, SequenceData, SequenceId, dummy_state_slots
from common_engine.support.errors import StartupError, first_line
from common_engine.support.math import cdiv
from common_engine.worker.input_batch import build_input_batch
from common_engine.worker.interface import LoadedModel, Runner

_PARAMS_WITH_EVERY_FEATURE = SamplingParams(
    seed=0, top_k=2, logprobs=MAX_LOGPROBS, logit_bias={0: 1}, repetition_penalty=2, min_tokens=1, stop_token_ids=[0]
)


class _DummyStep(NamedTuple):
    chunk_lengths: list[int]
    has_prompt_logprobs: bool = False


def open_warm(
    model: LoadedModel, settings: EngineSettings, config: ModelConfig, num_blocks: int, context: int
) -> tuple[Runner, BlockMemory]:
    """Allocates the KV cache, and warms a GPU up. A CPU compiles nothing, and records a step when it first meets it."""
    runner, memory = model.open(num_blocks, context)
    if settings.device != "cuda":
        return runner, memory
    try:
        steps = _dummy_steps(settings, model.info.capture_sizes, context, config.max_indivisible_tokens(context))
        _run_steps(runner, settings, steps, config, model.info.block_layout)
        memory.write([0], memory.read([0]))
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        raise StartupError(
            "Too little GPU memory for the largest step. Lower --max-num-batched-tokens or --max-num-seqs, "
            f"or free the GPU ({first_line(error)[:200]})."
        ) from None
    return runner, memory


def _run_steps(
    runner: Runner, settings: EngineSettings, steps: Iterator[_DummyStep], config: ModelConfig, layout: BlockLayout
) -> None:
    sampling_metadata = SamplingMetadataBuilder(config.vocab_size, settings.max_num_logits)
    previous_chunks: list[Chunk] = []
    for step in steps:
        chunks = [
            _dummy_chunk(request_id, length, layout, has_prompt_logprobs=step.has_prompt_logprobs)
            for request_id, length in enumerate(step.chunk_lengths)
        ]
        if config.pooler:
            runner.forward(build_input_batch(chunks, []))
            wait_for_output = runner.pool([1] * len(chunks), config.pooler.mode)
            wait_for_output()
            continue
        chunks[0].has_placeholder = settings.pipeline_parallel_size == 1 and step.chunk_lengths[0] == 1
        runner.forward(build_input_batch(chunks, previous_chunks))
        metadata, _ = sampling_metadata.build(chunks, {})
        wait_for_output = runner.sample(metadata)
        wait_for_output()
        previous_chunks = chunks


def _dummy_steps(
    settings: EngineSettings, graph_sizes: list[int], context: int, max_indivisible_tokens: int
) -> Iterator[_DummyStep]:
    token_budget = settings.max_num_batched_tokens
    max_length = context - 1
    max_batch_size = settings.max_num_logits
    # Kernels choose their tiles by the next power of two, so these sizes compile them all if there are no graphs.
    powers_of_2 = {1 << exponent for exponent in range(token_budget.bit_length())}
    sizes = {*graph_sizes, *powers_of_2, token_budget}
    # The largest graph goes first, so that the others fit in its memory.
    for size in sorted(sizes, reverse=True):
        num_chunks = min(cdiv(size, max_length), max_batch_size)
        yield _DummyStep(_divide_tokens(size, num_chunks, max_length))
    for batch_size in sorted({min(size, max_batch_size) for size in sizes}, reverse=True):
        yield _DummyStep([1] * batch_size)
    # Capturing empties the allocator's cache, so the steps that need the most memory come last, when theirs adds to
    # that of the graphs.
    yield _DummyStep([1] * max_batch_size)
    yield _DummyStep([min(token_budget, max_length)], has_prompt_logprobs=True)
    yield _DummyStep(_divide_tokens(token_budget, max_batch_size, max_length), has_prompt_logprobs=True)
    if max_indivisible_tokens:
        # A step exceeds the budget if its first prompt has a part that cannot be divided.
        num_tokens = token_budget + max_indivisible_tokens
        yield _DummyStep(_divide_tokens(num_tokens, min(cdiv(num_tokens, max_length), max_batch_size), max_length))


def _divide_tokens(num_tokens: int, num_chunks: int, max_length: int) -> list[int]:
    """Gives each chunk one token, and spends the rest on making the first ones as long as possible."""
    num_spare_tokens = num_tokens - num_chunks
    lengths = []
    for _ in range(num_chunks):
        num_extra_tokens = min(num_spare_tokens, max_length - 1)
        lengths.append(1 + num_extra_tokens)
        num_spare_tokens -= num_extra_tokens
    return lengths


def _dummy_chunk(request_id: int, length: int, layout: BlockLayout, *, has_prompt_logprobs: bool) -> Chunk:
    token_ids = [0] * length
    sequence = SequenceData(SequenceId(request_id, 0), _PARAMS_WITH_EVERY_FEATURE, token_ids, length)
    prompt_logprobs = PromptLogprobsRange(0, token_ids, MAX_LOGPROBS) if has_prompt_logprobs else None
    block_tables = ([0] * cdiv(length, layout.block_size),) * len(layout.groups)
    state_slots = dummy_state_slots(block_tables, count_recurrent_groups(layout.groups), layout.block_size)
    return Chunk(
        sequence, token_ids, 0, block_tables, samples=True, prompt_logprobs=prompt_logprobs, state_slots=state_slots
    )
