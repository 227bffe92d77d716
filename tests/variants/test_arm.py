"""The Arm variants' matmuls and attention, cross-compiled and run under QEMU. `make test-variants` builds them."""

import struct
import subprocess
from pathlib import Path

import pytest
import torch

from common_engine.kernels.cpu import _native
from common_engine.kernels.selection import select_kernels
from common_engine.layers.rotary_embedding import compute_cos_sin_cache
from tests.common_engine.kernels.test_attention import PagedSequence, random_qkv
from tests.support.weights import inputs_on_an_int8_grid, online_quantized, random_weight, tolerance

PROGRAM = Path(__file__).parents[2] / "build" / "arm" / "arm_kernels"
VARIANTS = ["neon_bf16", "neon_dotprod", "portable"]
NUM_CHUNK_SIZES = 7
OUTPUT_SIZE = 100
INPUT_SIZE = 300

pytestmark = pytest.mark.usefixtures("_seed")


@pytest.fixture
def _seed():
    torch.manual_seed(0)


def run_on_arm(*arguments, operands=(), cpu="max"):
    data = b"".join(struct.pack("<q", each.nbytes) + each.view(torch.uint8).numpy().tobytes() for each in operands)
    command = ["qemu-aarch64", "-cpu", cpu, PROGRAM, *map(str, arguments)]
    return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True, timeout=120).stdout


def check_on_arm(arguments, operands, expected, allowed_error):
    output = bytearray(run_on_arm(*arguments, operands=operands))
    whole, *chunked = torch.frombuffer(output, dtype=torch.float32).view(NUM_CHUNK_SIZES, *expected.shape)
    torch.testing.assert_close(whole, expected, atol=allowed_error, rtol=allowed_error)
    assert all(torch.equal(each, whole) for each in chunked)


def check_linear(variant, dtype, weight, operands, allowed_error, group_size=0):
    x = inputs_on_an_int8_grid(29, INPUT_SIZE)
    expected = select_kernels("reference", "float32", 1).create_linear(weight, None)(x)
    arguments = variant, "linear", _native.Dtype[dtype].value, OUTPUT_SIZE, INPUT_SIZE, group_size
    operands = [torch.zeros(0) if each is None else each for each in operands]
    check_on_arm(arguments, [*operands, x], expected, allowed_error)


@pytest.mark.parametrize(
    ("cpu", "expected"), [("max", VARIANTS), ("neoverse-n1", VARIANTS[1:]), ("cortex-a72", VARIANTS[2:])]
)
def test_a_cpu_gets_the_variants_that_it_can_run(cpu, expected):
    assert run_on_arm(cpu=cpu).decode().split() == expected


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_plain_matmul_matches_the_reference_and_is_batch_invariant(variant, dtype):
    weight = random_weight(OUTPUT_SIZE, INPUT_SIZE).to(getattr(torch, dtype))
    check_linear(variant, dtype, weight, [weight, None, None], tolerance(variant, dtype))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "group_size"),
    [("int8", 128), ("int8", 10**6), ("int4", 32), ("float8", 16), ("nvfp4", 16), ("mxfp4", 32), ("w4a8", 32)],
)
def test_a_quantised_matmul_matches_the_reference_and_is_batch_invariant(variant, dtype, group_size):
    if dtype == "w4a8":
        weight = online_quantized(random_weight(OUTPUT_SIZE, INPUT_SIZE), "int4")
    else:
        weight = random_weight(OUTPUT_SIZE, INPUT_SIZE, dtype, group_size)
    check_linear(variant, dtype, weight, [weight.values, weight.scales, weight.row_scales], 2e-3, weight.group_size)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8"])
def test_attention_matches_the_reference_and_is_bit_identical_for_any_chunk_size(variant, dtype):
    shape = (3, 1, 16, 16)
    length = 270
    qkv = random_qkv(shape, length)
    cos_sin = torch.from_numpy(compute_cos_sin_cache({"rope_type": "default", "rope_theta": 1e4}, 16, length))
    expected = PagedSequence("reference", dtype, shape, length).run(qkv)
    arguments = variant, "attention", _native.Dtype[dtype].value, *shape[:3]
    check_on_arm(arguments, [qkv, cos_sin], expected, tolerance(variant, dtype))
