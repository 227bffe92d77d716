import dataclasses
import shutil

import pytest
import safetensors.torch
import torch

from baton import LLM
from common_engine.engine import Engine
from common_engine.protocol.events import Failure, Token
from tests.support.fake_model import FakeModel, expected_answer, new_request, new_scheduler
from tests.support.results import generate


class OutOfMemoryOnSeven(FakeModel):
    def execute(self, chunks):
        if any(7 in chunk.tokens for chunk in chunks):
            raise MemoryError
        return super().execute(chunks)


def test_an_error_in_a_step_fails_only_the_request_at_fault():
    parts = dict.fromkeys(field.name for field in dataclasses.fields(Engine))
    engine = Engine(**parts | {"scheduler": new_scheduler(), "executor": OutOfMemoryOnSeven()})
    requests, events = [new_request([1, 2]), new_request([7], n=2), new_request([2, 1])], []
    for request_id, request in enumerate(requests):
        engine.scheduler.add(request_id, request)
    while engine.step(events.extend):
        pass
    assert [event.request_id for event in events if isinstance(event, Failure)] == [1]
    for request_id in (0, 2):
        answer = [event.token for event in events if isinstance(event, Token) and event.request_id == request_id]
        assert answer == expected_answer(requests[request_id], 0)
    assert engine.scheduler.pool.held == 0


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
