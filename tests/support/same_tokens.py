"""A crowd of unlike requests, whose answers must not depend on each other."""

import dataclasses

from baton import SamplingParams
from common_engine.scheduling.scheduler import Scheduler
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


def together(llm):
    return llm.generate(PROMPTS, PARAMS, use_tqdm=False)


def run_ahead(llm):
    """As on a GPU."""
    scheduler = Scheduler(dataclasses.replace(llm._engine.scheduler.config, runs_ahead=True))
    llm._engine = dataclasses.replace(llm._engine, scheduler=scheduler)
    return llm
