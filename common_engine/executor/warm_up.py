"""Made-up steps that use every kernel, record every replay, and need as much memory as any real step can.

They write only to block 0, and publish nothing.
"""

from collections.abc import Iterator

from common_engine.config import SHORT_RUN, EngineSettings
from common_engine.executor.step_executor import Runner
from common_engine.kv_cache.memory import BlockMemory
from common_engine.protocol.params import MAX_LOGPROBS, SamplingParams
from common_engine.sampling.metadata import build_sampling_metadata
from common_engine.scheduler.output import Chunk, PromptLogprobsRange, SamplingInput
from common_engine.support.errors import StartupError, first_line
from common_engine.worker.input_batch import build_input_batch
from common_engine.worker.interface import LoadedModel

_EVERYTHING = SamplingParams(
    seed=0, logprobs=MAX_LOGPROBS, logit_bias={0: 1}, repetition_penalty=2, min_tokens=1, stop_token_ids=[0]
)


def open_warm(
    model: LoadedModel, settings: EngineSettings, vocab_size: int, num_blocks: int, context: int
) -> tuple[Runner, BlockMemory]:
    """A CPU compiles nothing, and records a step when it first meets its size."""
    runner, memory = model.open(num_blocks, context)
    try:
        if settings.device == "cuda":
            _warm_up(runner, memory, settings, model.traits.replay_sizes, context, vocab_size)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        raise StartupError(
            "Too little GPU memory for the largest step. Lower --max-num-batched-tokens or --max-num-seqs, "
            f"or free the GPU ({first_line(error)[:200]})."
        ) from None
    return runner, memory


def _warm_up(
    runner: Runner, memory: BlockMemory, settings: EngineSettings, replay_sizes: list[int], context: int, vocab: int
) -> None:
    before: list[Chunk] = []
    for lengths in _steps(settings, replay_sizes, context):
        chunks = [_chunk(number, length, settings.block_size) for number, length in enumerate(lengths)]
        chunks[0].follows = settings.pipeline_parallel_size == 1 and lengths[0] == 1
        runner.forward(build_input_batch(chunks, before))
        runner.draw(build_sampling_metadata(chunks, vocab)[0])()
        before = chunks
    memory.write([0], memory.read([0]))


def _steps(settings: EngineSettings, replay_sizes: list[int], context: int) -> Iterator[list[int]]:
    budget, longest = settings.max_num_batched_tokens, context - 1
    seats = settings.most_draws
    # The largest goes first, so that the others fit in its memory. Recording empties the allocator's cache,
    # so the eager steps come last, when their memory adds to that of the recordings.
    yield from ([1] * size for size in reversed(replay_sizes))
    yield [1] * seats
    yield [1]
    yield [min(budget, longest)]
    yield [min(budget // seats, longest, SHORT_RUN)] * seats
    spare = budget - seats
    yield [1 + min(max(spare - seat * (longest - 1), 0), longest - 1) for seat in range(seats)]


def _chunk(number: int, length: int, block_size: int) -> Chunk:
    tokens, blocks = [0] * length, [0] * -(-length // block_size)
    scoring = PromptLogprobsRange(0, tokens, MAX_LOGPROBS) if length > 1 else None
    return Chunk((number, 0), tokens, 0, blocks, SamplingInput(_EVERYTHING, 0, tokens, length), scoring)
