import shutil

import pytest
import safetensors.torch
import torch

from baton import LLM, SamplingParams
from common_engine.protocol.events import Failure, Token
from common_engine.protocol.request import Request
from common_engine.worker.model_runner import ModelRunner
from tests.support.models import random_prompt
from tests.support.results import exact, generate
from tests.support.same_tokens import with_async_scheduling
from tests.support.workload import request_kinds

POISON = 516


@pytest.mark.parametrize("overlap", [lambda llm: llm, with_async_scheduling], ids=["sync", "async"])
@pytest.mark.parametrize("moment", ["forward", "sample", "wait"])
def test_an_error_in_a_step_fails_only_the_request_at_fault(tiny_model, llm, monkeypatch, caplog, overlap, moment):
    params = {"seed": 1, "max_tokens": 12, "frequency_penalty": 1, "ignore_eos": True}
    wanted = [generate(llm, prompt, **params).outputs[0].token_ids for prompt in ([5, 6], [7])]
    forward = ModelRunner.forward
    sample = ModelRunner.sample
    steps = []

    def unless_poisoned(now, step, work):
        if now == moment and POISON in step.input_ids:
            raise MemoryError
        return work()

    def faulty_forward(runner, inputs):
        steps.append(inputs)
        unless_poisoned("forward", inputs, lambda: forward(runner, inputs))

    def faulty_sample(runner, metadata):
        step = steps[-1]
        wait = unless_poisoned("sample", steps[-1], lambda: sample(runner, metadata))
        return lambda: unless_poisoned("wait", step, wait)

    monkeypatch.setattr(ModelRunner, "forward", faulty_forward)
    monkeypatch.setattr(ModelRunner, "sample", faulty_sample)
    engine = overlap(LLM(tiny_model, kv_cache_size="1MiB"))._engine
    events = []
    for request_id, prompt in enumerate(([5, 6], [7], [POISON])):
        engine.add_request(request_id, Request(prompt, SamplingParams(**params)))
        engine.step(events.extend)
    while engine.step(events.extend):
        pass
    assert [event.request_id for event in events if isinstance(event, Failure)] == [2]
    assert [[e.token for e in events if isinstance(e, Token) and e.request_id == own] for own in (0, 1)] == wanted
    assert "A step failed" in caplog.text
    assert (engine.stats().num_held_blocks, len(steps[-3].input_ids)) == (0, 2)  # and they share steps again


def test_grammars_and_stop_tokens_hold_under_async_scheduling(tiny_model, llm):
    kinds = [fields for make in request_kinds() if "tools" not in (fields := make(seed=1))]
    params = [SamplingParams(logprobs=0, **fields) for fields in (*kinds, {"seed": 2, "stop": "e", "max_tokens": 99})]
    prompts = [random_prompt(20) for _ in params]
    ahead = with_async_scheduling(LLM(tiny_model, kv_cache_size="1MiB"))
    got, wanted = (list(map(exact, each.generate(prompts, params, use_tqdm=False))) for each in (ahead, llm))
    assert (got, ahead._engine.stats().num_held_blocks) == (wanted, 0)


def test_a_nan_fails_its_request_and_poisons_no_block(tiny_model, tmp_path, llm):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    weights = safetensors.torch.load_file(tiny_model / "model.safetensors")
    weights["model.embed_tokens.weight"][515] = torch.nan
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    broken = LLM(tmp_path, kv_cache_size="16KiB")
    with pytest.raises(RuntimeError, match="not finite"):
        generate(broken, [515] * 40)
    healthy = {"temperature": 0, "logit_bias": {515: -100}, "logprobs": 1}
    assert generate(broken, [5, 6, 7], **healthy).outputs == generate(llm, [5, 6, 7], **healthy).outputs
