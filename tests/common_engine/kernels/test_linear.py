import pytest
import torch

from common_engine.kernels.interface import CaptureRefused, LoRAShape, LoRAWeights, RMSNormParams
from common_engine.kernels.selection import select_kernels
from common_engine.layers.activation import SiluAndMul
from common_engine.support.errors import StartupError
from tests.support.weights import (
    QUANTIZED,
    assert_stages_match_the_fused_layer,
    inputs_on_an_int8_grid,
    online_quantized,
    random_experts,
    random_weight,
    routings,
    tolerance,
)

SHAPES = [(1, 1), (7, 33), (64, 64), (130, 50), (576, 192)]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_linear_matches_the_reference(variant, dtype, gated, fused):
    native = select_kernels(variant, dtype, 2)
    reference = select_kernels("reference", "float32", 1)
    for output_size, input_size in SHAPES:
        num_weight_rows = 2 * output_size if gated else output_size
        weight = (torch.randn(num_weight_rows, input_size) / input_size**0.5).to(getattr(torch, dtype))
        bias = torch.randn(len(weight)) if fused else None
        layers = [
            kernels.create_linear(weight, bias, activation=SiluAndMul() if gated else None)
            for kernels in (native, reference)
        ]
        for rows in (0, 1, 2, 3, 13, 70):
            x = torch.randn(rows, input_size)
            residual = torch.randn(rows, output_size)
            norm = RMSNormParams(torch.rand(input_size), 1e-5)
            actual, expected = (
                layer(x, norm=norm, residual=residual.clone()) if fused else layer(x) for layer in layers
            )
            torch.testing.assert_close(actual, expected, atol=tolerance(variant, dtype), rtol=tolerance(variant, dtype))


@pytest.mark.parametrize("gated", [False, True])
def test_linear_is_bit_identical_for_any_batch_and_thread_count(variant, dtype, gated):
    weight = torch.randn(384, 1000)
    x = torch.randn(200, 1000)
    norm = RMSNormParams(torch.rand(1000), 1e-5)
    full_batch = select_kernels(variant, dtype, 1).create_linear(
        weight, None, activation=SiluAndMul() if gated else None
    )(x, norm=norm)
    for threads in (2, 64):
        layer = select_kernels(variant, dtype, threads).create_linear(
            weight, None, activation=SiluAndMul() if gated else None
        )
        for rows in (*range(1, 15), 97):
            assert torch.equal(layer(x[rows : 2 * rows], norm=norm), full_batch[rows : 2 * rows])


def test_embeddings_are_read_from_the_packed_weight(variant, dtype):
    weight = torch.randn(77, 50).to(getattr(torch, dtype))
    weight[0, :3] = torch.tensor([1e-7, -0.0, 6e4])  # In float16 these are a subnormal, -0 and a huge value.
    indices = torch.tensor([0, 76, 31, 32, 0], dtype=torch.int32)
    assert torch.equal(
        select_kernels(variant, dtype, 2).create_linear(weight, None).embed(indices), weight[indices].float()
    )


def test_the_gate_saturates_without_overflow(variant):
    layer = select_kernels(variant, "float32", 1).create_linear(torch.eye(2), None, activation=SiluAndMul())
    assert layer(torch.tensor([[-1e4, 1.0], [1e4, 1.0]])).flatten().tolist() == pytest.approx([0, 1e4])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", QUANTIZED, ids=str)
def test_quantised_linear_matches_the_reference_and_is_batch_invariant(variant, kind, gated):
    native, reference = (select_kernels(name, "float32", 3) for name in (variant, "reference"))
    for output_size, input_size in [*SHAPES, (96, 1500)]:
        num_weight_rows = 2 * output_size if gated else output_size
        weight = random_weight(num_weight_rows, input_size, *kind)
        bias = torch.randn(num_weight_rows)
        layer, reference_layer = (
            kernels.create_linear(weight, bias, activation=SiluAndMul() if gated else None)
            for kernels in (native, reference)
        )
        x = torch.randn(70, input_size)
        norm = RMSNormParams(torch.rand(input_size), 1e-5)
        x[1] = 0
        x[2, 0] = 300
        full_batch = layer(x, norm=norm)
        torch.testing.assert_close(full_batch, reference_layer(x, norm=norm), atol=2e-3, rtol=2e-3)
        for rows in range(1, 15):
            assert torch.equal(layer(x[rows : 2 * rows], norm=norm), full_batch[rows : 2 * rows])


def test_int8_weights_are_within_half_a_step_and_the_largest_sums_are_exact(variant):
    kernels = select_kernels(variant, "float32", 1)
    weight = torch.randn(40, 300)
    weight[:, :128] *= 100
    dequantized = kernels.create_linear(online_quantized(weight, "int8"), None).embed(
        torch.arange(40, dtype=torch.int32)
    )
    error = (dequantized - weight).abs()
    assert error[:, 128:].max() < 5 / 254
    assert error.max() < 500 / 254
    layer = kernels.create_linear(online_quantized(-torch.ones(1, 4096), "int8"), None)
    x = torch.ones(3, 4096)
    x[1, 7] = torch.nan
    x[2, 7] = torch.inf
    assert layer(x).flatten().tolist() == pytest.approx([-4096, torch.nan, torch.nan], nan_ok=True)


@pytest.mark.parametrize("gated", [False, True])
def test_online_int4_matches_the_reference_and_is_batch_invariant(variant, gated):
    native, reference = (select_kernels(name, "float32", 3) for name in (variant, "reference"))
    for output_size, input_size in [*SHAPES, (96, 1500)]:
        weight = online_quantized(random_weight(2 * output_size if gated else output_size, input_size), "int4")
        layer, reference_layer = (
            kernels.create_linear(weight, None, activation=SiluAndMul() if gated else None)
            for kernels in (native, reference)
        )
        x = inputs_on_an_int8_grid(40, input_size)
        x[1] = 0
        full_batch = layer(x)
        torch.testing.assert_close(full_batch, reference_layer(x), atol=1e-4, rtol=1e-4)
        for rows in range(1, 15):
            assert torch.equal(layer(x[rows : 2 * rows]), full_batch[rows : 2 * rows])


def test_the_largest_sums_of_online_int4_are_exact_and_an_outlier_harms_only_its_group(variant):
    layer = select_kernels(variant, "float32", 1).create_linear(
        online_quantized(torch.full((1, 64), 15.0), "int4"), None
    )
    x = torch.ones(5, 64)
    x[1] = -1
    x[2, :32] = 0
    x[2, 7] = 1000
    x[3, 7] = torch.nan
    x[4, 7] = torch.inf
    assert layer(x).flatten().tolist() == pytest.approx([960, -960, 15 * 1032, torch.nan, torch.nan], nan_ok=True)


def test_online_int4_rounds_better_than_to_nearest():
    weight = torch.randn(256, 32)
    weight[0] = 0
    low, high = weight.aminmax(dim=1, keepdim=True)
    scale = ((high - low) / 15).clamp(min=1e-9)
    zero_point = (-low / scale).round()
    nearest = (((weight / scale).round() + zero_point).clamp(0, 15) - zero_point) * scale
    rounded = online_quantized(weight, "int4").dequantize()
    assert not rounded[0].any()
    assert (rounded - weight).square().mean() < 0.92 * (nearest - weight).square().mean()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e7])
def test_online_int4_refuses_a_weight_that_it_cannot_hold(value):
    with pytest.raises(StartupError, match="not finite, or too large"):
        online_quantized(torch.tensor([[1.0, value]]), "int4").dequantize()


def test_recordings_that_share_buffers_follow_their_own_inputs(variant):
    kernels = select_kernels(variant, "float32", 2)
    layers = [kernels.create_linear(torch.randn(64, 64), None) for _ in range(3)]
    inputs = [torch.zeros(n, 64) for n in (3, 4)]

    def step(x):
        return layers[2](layers[1](layers[0](x)), residual=layers[0](x))

    replays = [kernels.capture(lambda x=x: step(x)) for x in inputs]
    for x, replay in [*zip(inputs, replays, strict=True)] * 2:
        x.normal_()
        assert torch.equal(replay(), step(x))


@pytest.mark.parametrize("output_sizes", [(37,), (21, 21), (40, 3, 22)], ids=str)
def test_lora_applies_each_rows_adapter_and_is_batch_invariant(variant, dtype, output_sizes):
    def rounded(*shape):
        return (torch.randn(shape) / shape[1] ** 0.5).to(getattr(torch, dtype))

    weight = rounded(sum(output_sizes), 50)
    x = torch.randn(40, 50)
    lora_indices = torch.randint(4, (40,), dtype=torch.int32)
    backends = select_kernels(variant, dtype, 3), select_kernels("reference", "float32", 1)
    layer, reference_layer = (
        kernels.create_linear(
            weight,
            None,
            activation=SiluAndMul() if len(output_sizes) == 2 else None,
            lora=LoRAShape(3, 18, output_sizes),
        )
        for kernels in backends
    )
    for slot, rank in ((1, 2), (2, 6), (2, 0), (3, 18)):
        adapter = LoRAWeights(rounded(len(output_sizes) * rank, 50), rounded(sum(output_sizes), rank)) if rank else None
        layer.set_lora(slot, adapter)
        reference_layer.set_lora(slot, adapter)
    full_batch = layer(x, lora_indices=lora_indices)
    torch.testing.assert_close(
        full_batch,
        reference_layer(x, lora_indices=lora_indices),
        atol=2 * tolerance(variant, dtype),
        rtol=tolerance(variant, dtype),
    )
    assert torch.equal((full_batch == layer(x)).all(1), lora_indices % 2 == 0)
    for rows in (1, 2, 7):
        assert torch.equal(
            layer(x[rows : 2 * rows], lora_indices=lora_indices[rows : 2 * rows]), full_batch[rows : 2 * rows]
        )


@pytest.mark.parametrize("name", routings())
def test_the_stages_of_a_moe_layer_give_the_bits_of_the_fused_one(variant, name):
    assert_stages_match_the_fused_layer(select_kernels(variant, "bfloat16", 3), name, num_tokens=30)


@pytest.mark.parametrize("name", routings())
def test_moe_matches_the_reference_and_a_nan_stays_in_its_row(variant, name):
    routing, activation = routings()[name]
    weights = random_experts(routing, activation, 50, 21)
    native, reference_layer = (
        select_kernels(each, "float32", 3).create_moe(weights, routing, activation) for each in (variant, "reference")
    )
    x = torch.randn(60, 50)
    logits = torch.randn(60, routing.num_experts)
    norm = RMSNormParams(torch.rand(50), 1e-5)
    expected = reference_layer(x, logits, norm=norm, residual=x.clone())
    x[0] = torch.nan
    logits[0] = torch.nan
    full_batch = native(x, logits, norm=norm, residual=x.clone())
    torch.testing.assert_close(full_batch[1:], expected[1:], atol=1e-5, rtol=1e-5)
    for rows in (slice(1, 2), slice(2, 4), slice(9, 30)):
        assert torch.equal(native(x[rows], logits[rows], norm=norm, residual=x[rows].clone()), full_batch[rows])


@pytest.mark.parametrize(
    "operation",
    [torch.tanh, lambda x: x.mul_(2), lambda x: x[:1], lambda x: x.tolist(), lambda x: x.numpy()],
    ids=["function", "in place", "view", "tolist", "numpy"],
)
def test_a_step_with_a_torch_operation_is_refused_and_the_kernels_still_run(variant, operation):
    kernels = select_kernels(variant, "float32", 1)
    layer = kernels.create_linear(torch.eye(4), None)
    x = torch.ones(2, 4)
    with pytest.raises(CaptureRefused, match="it calls torch"):
        kernels.capture(lambda: operation(layer(x, residual=x)))
    assert torch.equal(layer(x), torch.ones(2, 4))
