"""CUDA graphs and torch.compile for the Transformers backend, as far as a CPU can show them. tests/gpu has the rest."""

import logging

import peft
import pytest
import torch

from baton import LLM, SamplingParams
from common_engine.kernels.reference.backend import ReferenceKernels
from common_engine.kernels.triton.backend import TritonKernels
from common_engine.models.transformers_backend import compilation, layers
from common_engine.models.transformers_backend.capture_check import find_capture_obstacle
from common_engine.models.transformers_backend.model import TransformersModel
from tests.support import stand_in_cuda
from tests.support.models import TRANSFORMERS_FAMILIES, lora_modules, random_prompt, save_adapter, save_tiny_model
from tests.support.results import errors_against, in_transformers, scored

COMPILE = torch.compile
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}
MODELS = TRANSFORMERS_FAMILIES | {
    "dynamic RoPE": {"family": "Phi", "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}},
    "LongRoPE": TRANSFORMERS_FAMILIES["Phi-3"] | {"original_max_position_embeddings": 8, "rope_parameters": LONGROPE},
}
SMALL = {"kv_cache_size": "1MiB", "max_num_seqs": 4, "max_num_batched_tokens": 6, "max_model_len": 8}


def largest_error(llm, model, **options):
    """Generates in steps of many sizes, down to one token, and compares the logprobs with transformers' own."""
    prompts = [random_prompt(length) for length in (1, 2, 3)]
    params = [SamplingParams(**scored(count)) for count in (3, 4, 5)]
    return max(errors_against(model, each).max() for each in llm.generate(prompts, params, use_tqdm=False, **options))


@pytest.mark.parametrize(
    ("forward", "obstacle"),
    [
        (lambda x: x.sum().item(), "reads a tensor's value"),
        (lambda x: bool(x.max() > 1), "reads a tensor's value"),
        (lambda x: torch.where(x > 0), "aten.nonzero returns a shape that depends"),
        (lambda x: x.repeat_interleave(x.long()), "returns a shape that depends"),
        (lambda x: x[x > 0], "selects with a mask"),
        (lambda x: x.tolist(), "copies between the host and the GPU"),
        (lambda x: torch.ones(3).to(x.device), "copies between the host and the GPU"),
        (lambda x: x.copy_(torch.ones(3)), "copies between the host and the GPU"),
        (lambda x: x[torch.tensor([0, 2])], "copies between the host and the GPU"),
        (lambda x: x[x.long()].double() * torch.tensor(2.0), None),
        (lambda x: x.repeat_interleave(2).masked_fill(x[0] > 0, 1), None),
        (lambda x: x * torch.ones(3).sum().item(), None),
    ],
)
def test_what_a_graph_cannot_replay_is_found(forward, obstacle):
    """The meta device stands for the GPU, so that the host is another device."""
    with torch.inference_mode():
        x = torch.ones(3, device="meta")
        found = find_capture_obstacle(lambda: forward(x), x.device)
    assert obstacle in found if obstacle else found is None


def test_a_tensor_that_is_made_on_the_device_from_python_values_is_found():
    """The meta device makes such a tensor in another way than real ones do."""
    x = torch.ones(3)
    assert "copies between" in find_capture_obstacle(lambda: x * x.new_tensor([1, 2, 3]), x.device)


@pytest.mark.usefixtures("quick_interpreter")
@pytest.mark.parametrize("name", ["GPT-2", "dynamic RoPE", "OLMoE"])
def test_padded_graphs_match_transformers_and_experts_run_eagerly(name, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "baton.engine")
    # With so few sizes the start is quick, and the rows that pad a step run past the end of GPT-2's table of positions.
    monkeypatch.setattr(TritonKernels, "capture_sizes", lambda *_, **__: [12])
    shape = {"max_position_embeddings": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = in_transformers(save_tiny_model(tmp_path, dtype="float32", **MODELS[name] | shape))
    stand_in_cuda.install(monkeypatch, total_bytes=8 << 30, free_bytes=8 << 30)
    llm = LLM(tmp_path, kernels="triton", **SMALL | {"max_num_seqs": 2, "max_num_batched_tokens": 12})
    num_captures = torch.cuda.graph.call_count
    stand_in_cuda.FakeGraph.num_replays = 0
    assert largest_error(llm, model) < 1e-4
    assert torch.cuda.graph.call_count == num_captures
    reasons = [message for message in caplog.messages if "runs eagerly" in message]
    if name == "OLMoE":
        assert num_captures == 0
        assert len(reasons) == 1
        assert "aten._grouped_mm" in reasons[0]
    else:
        assert stand_in_cuda.FakeGraph.num_replays >= 3
        assert reasons == []


@pytest.fixture
def compiles_on_cpu(monkeypatch):
    """The reference kernels pass for a GPU's. They capture nothing, so every step calls the compiled decoder."""
    monkeypatch.setattr(ReferenceKernels, "is_async", True)
    monkeypatch.setattr(compilation, "is_worthwhile", lambda device: True)
    yield
    torch.compiler.reset()


class CountingBackend:
    """Runs each of dynamo's graphs as it is, or with a change to its output."""

    def __init__(self, monkeypatch, change=lambda output: output):
        self.num_graphs = 0
        self.num_runs = 0
        self._change = change
        monkeypatch.setattr(torch, "compile", lambda f, options, **rest: COMPILE(f, backend=self.compile, **rest))

    def compile(self, graph, example_inputs):
        self.num_graphs += 1

        def run(*inputs):
            self.num_runs += 1
            return [self._change(output) for output in graph(*inputs)]

        return run


def count_steps(monkeypatch):
    steps = []
    forward = TransformersModel.forward
    monkeypatch.setattr(TransformersModel, "forward", lambda *arguments: steps.append(1) or forward(*arguments))
    return steps


@pytest.mark.sampled
@pytest.mark.usefixtures("compiles_on_cpu")
@pytest.mark.parametrize("name", ["GPT-2", "LongRoPE"])
def test_two_graphs_that_are_compiled_at_the_start_run_every_step(name, tmp_path, monkeypatch, caplog):
    backend = CountingBackend(monkeypatch)
    model = in_transformers(save_tiny_model(tmp_path, dtype="float32", **MODELS[name]))
    llm = LLM(tmp_path, kernels="reference", **SMALL)
    assert "without torch.compile" not in caplog.text
    backend.num_runs = 0
    steps = count_steps(monkeypatch)
    assert largest_error(llm, model) < 1e-4
    assert backend.num_graphs == 2
    assert backend.num_runs == len(steps) > 0


@pytest.mark.usefixtures("compiles_on_cpu", "quick_interpreter")
def test_the_custom_ops_run_the_triton_kernels_in_the_models_dtype_with_an_adapter(tmp_path, monkeypatch, caplog):
    """This backend does all that precedes inductor, whose C++ takes a minute to compile."""
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: COMPILE(f, backend="aot_eager", **rest))
    folder = save_tiny_model(tmp_path / "model", dtype="float16", **MODELS["Gemma 2"])
    adapter = save_adapter(folder, tmp_path / "adapter")
    llm = LLM(folder, kernels="triton", lora_modules=lora_modules({"tuned": adapter}), **SMALL)
    assert "without torch.compile" not in caplog.text
    # Only the uncompiled module makes this check, so a step that missed the compiled code would fail.
    monkeypatch.delattr(layers, "_check_shapes")
    tuned = peft.PeftModel.from_pretrained(in_transformers(folder), adapter)
    assert largest_error(llm, tuned, lora_request="tuned") < 0.03


@pytest.mark.exhaustive
@pytest.mark.usefixtures("compiles_on_cpu")
@pytest.mark.parametrize(
    ("change", "warning"), [(torch.neg, "changed the model's logits"), (lambda _: 1 / 0, "failed: division by zero")]
)
def test_compiled_code_that_differs_or_fails_is_dropped(change, warning, tmp_path, monkeypatch, caplog):
    backend = CountingBackend(monkeypatch, change)
    model = in_transformers(save_tiny_model(tmp_path, dtype="float32", num_hidden_layers=1, **MODELS["GPT-2"]))
    llm = LLM(tmp_path, kernels="reference", **SMALL)
    assert f"without torch.compile, which {warning}" in caplog.text
    backend.num_runs = 0
    assert largest_error(llm, model) < 1e-4
    assert backend.num_runs == 0


@pytest.mark.usefixtures("compiles_on_cpu")
def test_enforce_eager_compiles_nothing(tmp_path, monkeypatch):
    backend = CountingBackend(monkeypatch)
    LLM(save_tiny_model(tmp_path, **MODELS["Phi"]), kernels="reference", enforce_eager=True, **SMALL)
    assert backend.num_graphs == 0
