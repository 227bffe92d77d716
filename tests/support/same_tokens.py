"""A crowd of unlike requests, whose outputs must not depend on each other."""

import dataclasses

from baton import LLM, SamplingParams
from common_engine.scheduler.scheduler import Scheduler
from tests.support.models import random_prompt
from tests.support.results import exact

COMMON = {"max_tokens": 40, "logprobs": 3, "ignore_eos": True}
PARAMS = [
    SamplingParams(temperature=0, **COMMON),
    SamplingParams(seed=1, n=3, **COMMON),
    SamplingParams(seed=2, temperature=0.7, top_k=20, top_p=0.9, min_p=0.01, **COMMON),
    SamplingParams(seed=3, presence_penalty=0.5, frequency_penalty=0.5, repetition_penalty=1.3, **COMMON),
    SamplingParams(seed=4, prompt_logprobs=2, **COMMON),
    SamplingParams(temperature=0, **COMMON),
]
SHARED = random_prompt(70, 0)
PROMPTS = [random_prompt(290, 1), [*SHARED, 9], SHARED[:64], random_prompt(1, 2), SHARED + random_prompt(40, 3), SHARED]


def outcome(result):
    return exact(result), result.prompt_logprobs


def together(llm, **options):
    return llm.generate(PROMPTS, PARAMS, use_tqdm=False, **options)


def bytes_per_block_in_all_groups(llm):
    return len(llm._engine.config.kv_cache.groups) * llm._engine.memory.block_bytes


def assert_same_tokens(model, adapters=(None,) * 6, **settings):
    """Alone, in a crowd, in other chunks, from the cache and preempted. Returns the outcomes."""
    lone = LLM(model, enable_prefix_caching=False, threads=1, kv_cache_size="2MiB", **settings)
    requests = zip(PROMPTS, PARAMS, adapters, strict=True)
    alone = [outcome(lone.generate([p], s, use_tqdm=False, lora_request=a)[0]) for p, s, a in requests]
    crowded = LLM(model, max_num_batched_tokens=37, threads=3, kv_cache_size="2MiB", **settings)
    num_blocks = 21 + lone._engine.config.kv_cache.num_state_slots
    tight = with_async_scheduling(
        LLM(model, kv_cache_size=num_blocks * bytes_per_block_in_all_groups(lone), **settings)
    )
    for llm in (crowded, crowded, tight):
        assert list(map(outcome, together(llm, lora_request=adapters))) == alone
    assert crowded._engine.stats().num_reused_blocks > 18
    assert (crowded._engine.stats().num_held_blocks, tight._engine.stats().num_held_blocks) == (0, 0)
    return alone


def with_async_scheduling(llm):
    """Turns async scheduling on, as a GPU would."""
    engine = llm._engine
    engine.config = dataclasses.replace(engine.config, async_scheduling=True)
    engine._scheduler = Scheduler(engine.config)
    return llm
