"""Dummy steps that compile every GPU kernel, capture every graph, and need as much memory as any real step can.

They write only to block 0, and cache nothing.
"""

from collections.abc import Iterator

from common_engine.config import MAX_DECODE_QUERY_LEN, EngineSettings
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.kv_cache.memory import BlockMemory
from common_engine.kv_cache.spec import count_recurrent_groups
from common_engine.protocol.params import MAX_LOGPROBS, SamplingParams
from common_engine.sampling.metadata import build_sampling_metadata
from common_engine.scheduler.output import Chunk, PromptLogprobsRange, SequenceData, SequenceId, dummy_state_slots
from common_engine.support.errors import StartupError, first_line
from common_engine.support.math import cdiv
from common_engine.worker.input_batch import build_input_batch
from common_engine.worker.interface import LoadedModel, Runner

_PARAMS_WITH_EVERY_FEATURE = SamplingParams(
    seed=0, logprobs=MAX_LOGPROBS, logit_bias={0: 1}, repetition_penalty=2, min_tokens=1, stop_token_ids=[0]
)


def open_warm(
    model: LoadedModel, settings: EngineSettings, vocab_size: int, num_blocks: int, context: int
) -> tuple[Runner, BlockMemory]:
    """Allocates the KV cache, and warms a GPU up. A CPU compiles nothing, and records a step when it first meets it."""
    runner, memory = model.open(num_blocks, context)
    if settings.device != "cuda":
        return runner, memory
    try:
        steps = _chunk_lengths(settings, model.info.capture_sizes, context)
        _run_steps(runner, settings, steps, vocab_size, model.info.block_layout)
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
    runner: Runner, settings: EngineSettings, steps: Iterator[list[int]], vocab_size: int, layout: BlockLayout
) -> None:
    previous_chunks: list[Chunk] = []
    for lengths in steps:
        chunks = [_dummy_chunk(request_id, length, layout) for request_id, length in enumerate(lengths)]
        chunks[0].has_placeholder = settings.pipeline_parallel_size == 1 and lengths[0] == 1
        runner.forward(build_input_batch(chunks, previous_chunks))
        metadata, _ = build_sampling_metadata(chunks, vocab_size, {})
        wait_for_output = runner.sample(metadata)
        wait_for_output()
        previous_chunks = chunks


def _chunk_lengths(settings: EngineSettings, graph_sizes: list[int], context: int) -> Iterator[list[int]]:
    """Yields the lengths of each step's chunks."""
    token_budget = settings.max_num_batched_tokens
    max_length = context - 1
    max_batch_size = settings.max_num_logits
    # The largest graph goes first, so that the others fit in its memory. Capturing empties the allocator's cache, so
    # the eager steps come last, when their memory adds to that of the graphs.
    for size in reversed(graph_sizes):
        yield [1] * size
    yield [1] * max_batch_size
    yield [1]
    yield [min(token_budget, max_length)]
    yield [min(token_budget // max_batch_size, max_length, MAX_DECODE_QUERY_LEN)] * max_batch_size
    # The last step has the most sequences, and spends the rest of the token budget on the longest possible prompts.
    num_spare_tokens = token_budget - max_batch_size
    lengths = []
    for _ in range(max_batch_size):
        num_extra_tokens = max(min(num_spare_tokens, max_length - 1), 0)
        lengths.append(1 + num_extra_tokens)
        num_spare_tokens -= num_extra_tokens
    yield lengths


def _dummy_chunk(request_id: int, length: int, layout: BlockLayout) -> Chunk:
    token_ids = [0] * length
    sequence = SequenceData(SequenceId(request_id, 0), _PARAMS_WITH_EVERY_FEATURE, token_ids, length)
    prompt_logprobs = PromptLogprobsRange(0, token_ids, MAX_LOGPROBS) if length > 1 else None
    block_tables = ([0] * cdiv(length, layout.block_size),) * len(layout.groups)
    state_slots = dummy_state_slots(block_tables, count_recurrent_groups(layout.groups), layout.block_size)
    return Chunk(
        sequence, token_ids, 0, block_tables, samples=True, prompt_logprobs=prompt_logprobs, state_slots=state_slots
    )
