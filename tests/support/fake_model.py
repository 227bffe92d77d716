"""A model with no tensors, for driving the real scheduler. It checks every block that a chunk reads."""

import zlib

from common_engine.kv_cache.spec import FullAttentionSpec, KVCacheConfig, RecurrentSpec, SlidingWindowSpec, group_layers
from common_engine.protocol.events import Logprobs
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.scheduler.output import ChunkOutput, SampledToken
from common_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from common_engine.worker.input_batch import build_input_batch

BLOCK = 4


def new_scheduler(num_blocks=64, windows=(0,), **changes):
    """`windows` has each layer's sliding window, 0 for full attention, or "recurrent"."""
    pages_by_spec = {}
    for layer, window in enumerate(windows):
        spec = {0: FullAttentionSpec(), "recurrent": RecurrentSpec()}.get(window) or SlidingWindowSpec(window)
        pages_by_spec.setdefault(spec, {})[layer] = 1
    groups = group_layers(pages_by_spec)
    config = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "fingerprint": "f"} | changes
    # These are the slots that `MemoryPlan` gives a sequence. The cache has room for one sequence's beside `num_blocks`.
    num_slots = 1 + max(changes.get("pp_size", 1), 2) + changes.get("num_lookahead_tokens", 0)
    num_slots *= "recurrent" in windows
    kv_cache = KVCacheConfig(num_blocks + num_slots * len(groups), BLOCK, groups, num_slots)
    return Scheduler(SchedulerConfig(kv_cache=kv_cache, **config))


def new_request(prompt, max_tokens=4, priority=0, cache_salt="", **params):
    return Request(list(prompt), SamplingParams(max_tokens=max_tokens, seed=0, **params), priority, cache_salt)


def kv_of(tokens, adapter="", group_index=0):
    """A position's KV is its group, the adapter and the tokens up to it."""
    return [(group_index, adapter, *tokens[: position + 1]) for position in range(len(tokens))]


def next_token(tokens, choice):
    return zlib.crc32(bytes([*tokens, choice])) % 3


def expected_output(request, choice):
    tokens = list(request.prompt)
    for _ in range(request.params.max_tokens):
        tokens.append(next_token(tokens, choice))
    return tokens[len(request.prompt) :]


def request_ids(chunks):
    return [chunk.sequence.id.request_id for chunk in chunks]


class FakeModel:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.slots = {}
        self.adapters = {0: ""}
        self._last_sampled = {}

    def read(self, block_table, length):
        return [self.slots.get((block_table[position // BLOCK], position % BLOCK)) for position in range(length)]

    def write(self, block_table, start, values):
        for position, value in enumerate(values, start):
            self.slots[block_table[position // BLOCK], position % BLOCK] = value

    def execute(self, chunks):
        outputs = [self._run(chunk) for chunk in chunks]
        self._last_sampled = {chunk.sequence.id: output.sampled for chunk, output in zip(chunks, outputs, strict=True)}
        return outputs

    def step(self, now=0):
        """Runs a whole step. Returns how many tokens each request computed, and the events."""
        scheduled = self.scheduler.schedule(now)
        events = scheduled.events + self.scheduler.update_from_output(scheduled.chunks, self.execute(scheduled.chunks))
        return {chunk.sequence.id.request_id: len(chunk.token_ids) for chunk in scheduled.chunks}, events

    def forward(self, chunk, tokens):
        """Checks what the chunk reads in each group, and writes what it computes. `tokens` are all up to its end."""
        groups = self.scheduler.config.kv_cache.groups
        for group_index, (group, block_table) in enumerate(zip(groups, chunk.block_tables, strict=True)):
            kv = kv_of(tokens, self.adapters[chunk.lora_index], group_index)
            if isinstance(group.spec, RecurrentSpec):
                self._scan(chunk, kv, build_input_batch([chunk], []).state_tables[group_index - len(groups)].tolist())
                continue
            window = getattr(group.spec, "sliding_window", None)
            first = max(chunk.start + 1 - window, 0) if window else 0
            context = self.read(block_table, chunk.start)
            assert context[first:] == kv[first : chunk.start], "a chunk read KV that is not its own"
            self.write(block_table, chunk.start, kv[chunk.start :])

    def _scan(self, chunk, kv, state_table):
        """A state is the KV of the last tokens, so that a checkpoint looks like any other block."""
        padded = [None] * BLOCK + kv
        if chunk.start:
            state = self.read(state_table[:1], BLOCK)
            assert state == padded[chunk.start : chunk.start + BLOCK], "a chunk read a state that is not its own"
        for length, block_id in enumerate(state_table[1:], chunk.start + 1):
            if block_id >= 0:
                self.write([block_id], 0, padded[length : length + BLOCK])

    def _run(self, chunk):
        sequence_id = chunk.sequence.id
        new_tokens = [self._last_sampled[sequence_id][0].token_id] if chunk.has_placeholder else chunk.token_ids
        tokens = chunk.sequence.token_ids[: chunk.start] + new_tokens
        self.forward(chunk, tokens)
        output = ChunkOutput([SampledToken(next_token(tokens, sequence_id.choice))] if chunk.samples else [])
        if chunk.prompt_logprobs:
            output.prompt_logprobs = [Logprobs(token, 0.0, 1, []) for token in chunk.prompt_logprobs.target_token_ids]
        return output
