"""Tests the matmuls that go through torch's own kernels. Without a GPU, stand-ins take their place."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from common_engine.distributed.cuda import open_device
from common_engine.distributed.device import Device
from common_engine.kernels.interface import LoRAShape, LoRAWeights, MoERouting, RMSNormParams
from common_engine.kernels.reference.backend import ReferenceKernels
from common_engine.kernels.triton import dense_matmuls, grouped_matmuls
from common_engine.kernels.triton.backend import TritonKernels
from common_engine.kernels.triton.weights import StackedWeights
from common_engine.layers.activation import SiluAndMul, SwigluOAIAndMul
from tests.support import stand_in_matmuls
from tests.support.device import DEVICE, ON_GPU
from tests.support.matmuls import ONE_GROUP, assert_near, run_linear, run_moe
from tests.support.weights import QUANTIZED, random_experts, random_weight

REFERENCE = ReferenceKernels("float32")


@pytest.fixture
def kernels(monkeypatch):
    if ON_GPU:
        return TritonKernels("bfloat16", open_device(DEVICE), deterministic=False)
    stand_in_matmuls.install(monkeypatch)
    return TritonKernels("bfloat16", stand_in_matmuls.Hopper(), deterministic=False)


def assert_chosen(kernels, matmul, expected_class):
    if kernels.device.capability != (9, 0) and type(matmul) is not expected_class:
        pytest.skip(f"this GPU does not use {expected_class.name}")
    assert type(matmul) is expected_class


@pytest.mark.parametrize(
    ("kind", "expected_class", "row_counts"),
    [
        (("float8", ONE_GROUP), dense_matmuls.RowwiseFloat8Matmul, [1, 6]),
        (("float8", 128), dense_matmuls.BlockFloat8Matmul, [1, 6]),
        (("int4", 32), dense_matmuls.Int4PackMatmul, [1, 17]),
        (("int4", 128), dense_matmuls.Int4PackMatmul, [16, 70, 257]),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_quantised_linear_layer_matches_the_reference(kernels, kind, expected_class, row_counts):
    weight = random_weight(48, 384, *kind)
    bias = torch.randn(48)
    layer = kernels.create_linear(weight, bias)
    assert_chosen(kernels, layer.matmul, expected_class)
    for index, num_rows in enumerate([*row_counts, 0]):
        options = {"num_rows": num_rows, "is_fused": index == 1}
        expected = run_linear(REFERENCE.create_linear(weight, bias), weight, "cpu", **options)
        assert_near(run_linear(layer, weight, DEVICE, **options), expected, expected_class.check_tolerance)


@pytest.mark.parametrize("kind", QUANTIZED, ids=str)
def test_many_rows_use_a_dequantised_weight(kind):
    weight = random_weight(37, 301, *kind)
    layer = TritonKernels("float32", open_device(DEVICE), deterministic=False).create_linear(weight, None)
    assert type(layer.matmul) is dense_matmuls.DequantizingMatmul
    x = torch.randn(dense_matmuls.MAX_FUSED_DEQUANT_ROWS + 1, 301)
    assert_near(layer(x.to(DEVICE)), x @ weight.dequantize().T, 1e-5)


def test_an_adapter_adds_to_an_fp8_layer_with_a_norm(kernels):
    weight = random_weight(32, 256, "float8", 128)
    adapter = LoRAWeights(random_weight(4, 256), random_weight(32, 4))
    x, norm_weight = torch.randn(3, 256) * 5, torch.rand(256)
    results = []
    for backend in (kernels, REFERENCE):
        device = backend.device.torch_device
        layer = backend.create_linear(weight, None, lora=LoRAShape(2, 4, (32,)))
        backend.device.synchronize()
        layer.set_lora(2, adapter)
        slots = torch.tensor([2, 0, 2], dtype=torch.int32, device=device)
        results.append(layer(x.to(device), norm=RMSNormParams(norm_weight.to(device), 1e-5), lora_indices=slots))
    assert_near(*results, 0.06)


def test_int4_weights_are_kept_only_in_the_packed_layout(kernels, monkeypatch):
    copies = []
    copy_to_device = StackedWeights.of

    def record_copy(*arguments):
        weights = copy_to_device(*arguments)
        copies.append(weakref.ref(weights.values))
        return weights

    monkeypatch.setattr(StackedWeights, "of", record_copy)
    layer = kernels.create_linear(random_weight(48, 256, "int4", 128), None)
    gc.collect()
    assert layer.matmul.weights.kind == "int4pack"
    assert {copy() is None for copy in copies} == {True}


@pytest.mark.parametrize(
    ("kind", "expected_class"),
    [
        ((), grouped_matmuls.TorchGroupedMatmul),
        (("float8", ONE_GROUP), grouped_matmuls.RowwiseFloat8GroupedMatmul),
        (("mxfp4", 32), grouped_matmuls.DequantizingGroupedMatmul),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_experts_match_the_reference(kernels, monkeypatch, kind, expected_class):
    monkeypatch.setattr(grouped_matmuls, "MAX_FUSED_DEQUANT_ROWS", 1)
    routing = MoERouting(8, range(2, 7), 2, True)
    activation = SwigluOAIAndMul(1.702, 7)
    weights = random_experts(routing, activation, 64, 32, *kind)
    experts, reference = (backend.create_moe(weights, routing, activation) for backend in (kernels, REFERENCE))
    assert_chosen(kernels, experts.down.matmul, expected_class)
    for num_tokens in (2, 9):
        actual = run_moe(experts, routing, 64, DEVICE, num_tokens)
        assert_near(actual, run_moe(reference, routing, 64, "cpu", num_tokens), expected_class.check_tolerance)


def test_a_worker_that_no_token_chose_returns_zeros(kernels):
    routing = MoERouting(4, range(2, 4), 2, True)
    experts = kernels.create_moe(random_experts(routing, SiluAndMul(), 64, 32), routing, SiluAndMul())
    logits = torch.tensor([[9.0, 9.0, 0.0, 0.0]], device=DEVICE)
    output = experts(torch.randn(1, 64).to(DEVICE), logits, norm=None, residual=None)
    assert torch.equal(output.cpu(), torch.zeros(1, 64))


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [(lambda out: out.roll(1, 1), "differs from the reference"), (lambda _: 1 / 0, "division by zero")],
)
def test_a_kernel_that_differs_or_raises_is_refused_once_and_triton_takes_over(
    kernels, monkeypatch, caplog, wrong, reason
):
    right = torch._weight_int4pack_mm
    monkeypatch.setattr(torch, "_weight_int4pack_mm", lambda *arguments: wrong(right(*arguments)))
    weight = random_weight(48, 128, "int4", 64)
    x = torch.randn(2, 128)
    for _ in range(2):
        assert_near(kernels.create_linear(weight, None)(x.to(DEVICE)), x @ weight.dequantize().T, 0.02)
    (warning,) = caplog.messages
    assert warning.startswith("The kernel torch._weight_int4pack_mm is refused")
    assert reason in warning
    caplog.clear()


def test_a_residual_or_a_bias_is_added_by_the_call_to_cublas():
    calls = []

    class RecordCalls(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            if not operation.is_view:
                calls.append((operation, [tensor.dtype for tensor in arguments[:3]]))
            return operation(*arguments, **keywords or {})

    device = open_device(DEVICE) if ON_GPU else Device("meta")
    kernels = TritonKernels("bfloat16", device, deterministic=False)
    o_proj = kernels.create_linear(torch.empty(8, 8), None)
    qkv_proj = kernels.create_linear(torch.empty(8, 8), torch.empty(8), narrow_output=True)
    x = torch.empty(3, 8, dtype=torch.bfloat16, device=device.torch_device)
    residual = torch.empty(3, 8, device=device.torch_device)
    with RecordCalls():
        assert o_proj(x, residual=residual) is residual
        assert qkv_proj(x).dtype == torch.bfloat16
    assert calls == [
        (torch.ops.aten.addmm.dtype_out, [torch.float32, torch.bfloat16, torch.bfloat16]),
        (torch.ops.aten.addmm.default, [torch.bfloat16] * 3),
    ]
