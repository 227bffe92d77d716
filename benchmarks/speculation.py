"""Speed and acceptance with a proposer, against the same engine without it. It fails if a token differs.

The two alternate, a fraction of a second at a time, so that both meet the same changes in the machine's speed.
"""

import argparse
import itertools
import random
import time
from collections.abc import Iterator

from baton import LLM, SamplingParams
from baton.bench.presets import CLOSED_LOOPS
from common_engine.config import DEFAULT_MODEL
from common_engine.frontend.chat.renderer import Chat
from common_engine.protocol.request import Request

SLICE_SECONDS = 0.3
PASSAGE = (
    "The harbour town keeps its lighthouse running although ships no longer need it. Every evening a volunteer "
    "climbs the ninety steps, wipes the salt from the glass and winds the old clockwork. Visitors often ask why "
    "anybody bothers. The usual answer is that the light was there when the fishing fleet came home in the storm "
    "of 1953, and that a town should remember what it owes. In summer the schoolchildren paint the railings, and "
    "in winter the baker brings soup to whoever is on duty. Nobody has ever been paid for any of this work."
)
# None of these is among those that `train_heads` learns from.
QUESTIONS = (
    "Why is the sky blue?",
    "Write a letter to a new neighbour.",
    "How do I learn to swim?",
    "Describe a castle.",
)
# Rounds of prompts that start together.
Workload = list[list[Request]]


def workloads(llm: LLM) -> dict[str, Workload]:
    frontend = llm._input_processor
    rng = random.Random(0)

    def request(prompt: list[int], tokens: int = 128, temperature: float = 0) -> Request:
        params = SamplingParams(temperature=temperature, seed=0, max_tokens=tokens)
        return Request(prompt, params, cache_salt=str(rng.random()))

    def preset(name: str, rounds: int) -> Workload:
        shape = CLOSED_LOOPS[name]
        ids = range(1000, min(30_000, frontend.vocab_size))
        return [[request(rng.choices(ids, k=shape.prompt_tokens)) for _ in range(shape.clients)] for _ in range(rounds)]

    encode = frontend.tokenizer.encode
    chats = [encode(frontend.render_chat(Chat(messages=[{"role": "user", "content": q}])).text) for q in QUESTIONS]
    copying = encode(f"Original:\n{PASSAGE}\n\nExact copy:\nThe harbour")
    return {
        "copy": [[request(copying, len(encode(PASSAGE)) - 2)] for _ in range(3)],
        "chat": [[request(prompt)] for prompt in chats],
        "sampled": [[request(prompt, temperature=0.8)] for prompt in chats],
        "single": preset("single", 4),
        "batch": preset("batch", 1),
    }


class Run:
    def __init__(self, llm: LLM, workload: Workload) -> None:
        self.seconds = 0.0
        self.steps = self._steps(llm, workload)
        self.tokens = []

    def run_a_slice(self) -> bool:
        start = time.perf_counter()
        goes_on = any(time.perf_counter() > start + SLICE_SECONDS for _ in self.steps)
        self.seconds += time.perf_counter() - start
        return goes_on

    def _steps(self, llm: LLM, workload: Workload) -> Iterator[None]:
        ids = itertools.count()
        for requests in workload:
            for request in requests:
                llm._engine.add_request(next(ids), request)
            while llm._engine.step(lambda events: self.tokens.extend((e.request_id, e.token) for e in events)):
                yield


def compare(plain: LLM, speculating: LLM, name: str, workload: Workload) -> None:
    before = speculating._engine.stats()
    going = list(runs := (Run(plain, workload), Run(speculating, workload)))
    while going:
        if not (behind := min(going, key=lambda run: (len(run.tokens), run.seconds))).run_a_slice():
            going.remove(behind)
    outputs = [sorted(run.tokens, key=lambda pair: pair[0]) for run in runs]
    assert outputs[0] == outputs[1], "speculation changed a token"
    after = speculating._engine.stats()
    tried = after.num_draft_tokens - before.num_draft_tokens
    accepted = after.num_accepted_draft_tokens - before.num_accepted_draft_tokens
    without, with_it = (len(run.tokens) / run.seconds for run in runs)
    print(
        f"{name:8} {without:6.1f} -> {with_it:6.1f} tokens/s, {with_it / without:.2f} x, {accepted} of {tried} accepted"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speculative")
    parser.add_argument("speculative_model", nargs="?")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", nargs="+")
    given = vars(parser.parse_args())
    only = given.pop("only")
    plain = LLM(given["model"], kv_cache_size="1GiB")
    speculating = LLM(kv_cache_size="1GiB", **given)
    for name, workload in workloads(plain).items():
        if name in (only or [name]):
            compare(plain, speculating, name, workload)
