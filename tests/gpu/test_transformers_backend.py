"""The Transformers backend under real CUDA graphs and torch.compile."""

import logging

import pytest
import torch

from baton import LLM, SamplingParams
from common_engine.models.transformers_backend import layers
from common_engine.models.transformers_backend.capture_check import find_capture_obstacle
from tests.support.device import TRITON, needs_gpu
from tests.support.models import TRANSFORMERS_FAMILIES, random_prompt, save_tiny_model
from tests.support.results import errors_against, in_transformers, scored

pytestmark = needs_gpu
SMALL = TRITON | {"max_num_seqs": 8, "max_num_batched_tokens": 64, "max_model_len": 128}


def logprob_errors(llm, folder):
    prompts = [random_prompt(length) for length in (90, 3, 41)]
    params = [SamplingParams(**scored(count)) for count in (4, 8, 12)]
    model = in_transformers(folder)
    return torch.cat([errors_against(model, each) for each in llm.generate(prompts, params, use_tqdm=False)])


@pytest.fixture
def replays(monkeypatch):
    graphs = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    return graphs


@pytest.mark.parametrize(("name", "dtype"), [("Gemma 2", "float32"), ("GPT-2", "float32"), ("Phi-3", "bfloat16")])
def test_graphs_of_the_compiled_module_match_transformers(name, dtype, tmp_path, replays, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "baton.engine")
    folder = save_tiny_model(tmp_path, dtype=dtype, **TRANSFORMERS_FAMILIES[name])
    llm = LLM(folder, **SMALL)
    assert "Compiling the model" in caplog.text
    assert "without torch.compile" not in caplog.text
    # Only the uncompiled module makes this check, so a step that missed the compiled code would fail.
    monkeypatch.delattr(layers, "_check_shapes")
    replays.clear()
    errors = logprob_errors(llm, folder)
    assert errors.max() < 1e-3 if dtype == "float32" else errors.mean() < 0.05
    assert replays


def test_a_model_with_experts_runs_eagerly(tmp_path, replays, caplog):
    caplog.set_level(logging.INFO, "baton.engine")
    folder = save_tiny_model(tmp_path, dtype="float32", **TRANSFORMERS_FAMILIES["OLMoE"])
    assert logprob_errors(LLM(folder, **SMALL), folder).max() < 1e-3
    assert "runs eagerly" in caplog.text
    assert not replays


@pytest.mark.parametrize(
    "forward",
    [torch.Tensor.tolist, lambda x: x.new_tensor([1.0]), lambda x: torch.linalg.inv(x.diag())],
    ids=["a copy to the host", "a copy from the host", "a wait inside an operation"],
)
def test_what_a_graph_cannot_replay_is_found(forward):
    x = torch.ones(3, device="cuda")
    assert find_capture_obstacle(lambda: forward(x), x.device)
    assert find_capture_obstacle(lambda: x.cumsum(0) * 2, x.device) is None
    assert torch.cuda.get_sync_debug_mode() == 0
