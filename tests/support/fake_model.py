"""An executor with no tensors, for driving the real scheduler. A wrong block shows as a wrong token."""

import zlib

from common_engine.protocol.events import Logprobs
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.scheduler.output import ChunkOutput
from common_engine.scheduler.scheduler import Scheduler, SchedulerConfig

BLOCK = 4


def new_scheduler(**changes):
    config = {"num_blocks": 64, "block_size": BLOCK, "max_num_seqs": 8, "max_num_batched_tokens": 32}
    return Scheduler(SchedulerConfig(**config | {"enable_prefix_caching": True, "fingerprint": "f"} | changes))


def new_request(prompt, max_tokens=4, priority=0, cache_salt="", **params):
    return Request(list(prompt), SamplingParams(max_tokens=max_tokens, seed=0, **params), priority, cache_salt)


def kv_of(tokens, adapter=""):
    """A position's KV is the adapter and the tokens up to it."""
    return [(adapter, *tokens[: position + 1]) for position in range(len(tokens))]


def next_token(tokens, choice):
    return zlib.crc32(bytes([*tokens, choice])) % 3


def expected_answer(request, choice):
    tokens = list(request.prompt)
    for _ in range(request.params.max_tokens):
        tokens.append(next_token(tokens, choice))
    return tokens[len(request.prompt) :]


class FakeModel:
    def __init__(self, window=0):
        self.slots, self.adapters, self._window = {}, {0: ""}, window
        self._drawn = {}

    def read(self, blocks, length):
        return [self.slots.get((blocks[position // BLOCK], position % BLOCK)) for position in range(length)]

    def write(self, blocks, start, values):
        for position, value in enumerate(values, start):
            self.slots[blocks[position // BLOCK], position % BLOCK] = value

    def execute(self, chunks):
        results = [self._run(chunk) for chunk in chunks]
        self._drawn = {chunk.sequence: [result.token] for chunk, result in zip(chunks, results, strict=True)}
        return results

    def _run(self, chunk):
        context, adapter = self.read(chunk.blocks, chunk.start), self.adapters[chunk.slot]
        tokens = [
            *(context[-1][1:] if context else ()),
            *(self._drawn[chunk.sequence] if chunk.follows else chunk.tokens),
        ]
        kv, first = kv_of(tokens, adapter), max(chunk.start + 1 - self._window, 0) if self._window else 0
        assert context[first:] == kv[first : chunk.start], "a chunk read KV that is not its own"
        self.write(chunk.blocks, chunk.start, kv[chunk.start :])
        scores = chunk.scoring and [Logprobs(target, 0.0, 1, []) for target in chunk.scoring.targets]
        return ChunkOutput(chunk.draw and next_token(tokens, chunk.draw.choice), prompt_logprobs=scores)
