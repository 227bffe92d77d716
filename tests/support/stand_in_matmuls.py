"""Stand-ins for torch's CUDA matmuls, so that the layouts and scales that Baton gives them are tested without a GPU.

Each asserts what torch's source requires, and computes what it specifies. The files are in aten/src/ATen/native/cuda,
at the commits that `dense_matmuls.py` and `grouped_matmuls.py` name.
"""

import itertools

import torch

from common_engine.distributed.device import Device

FLOAT8 = torch.float8_e4m3fn


class Hopper(Device):
    """The CPU, described as an H100, so that the kernels which are chosen for it run in the interpreter."""

    capability = (9, 0)
    shared_memory = 227 << 10


def install(patch):
    patch.setattr(torch.version, "cuda", "13.0")
    for stand_in in (_scaled_mm, _convert_weight_to_int4pack, _weight_int4pack_mm, _grouped_mm, _scaled_grouped_mm):
        patch.setattr(torch, stand_in.__name__, stand_in)


def _scaled_mm(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum=False):
    """ScaledBlas.cpp: `get_joint_scaling` and `_scaled_mm_out_cuda`."""
    (m, k), n = a.shape, b.shape[1]
    assert a.dtype == b.dtype == FLOAT8
    assert scale_a.dtype == scale_b.dtype == torch.float32
    assert out_dtype in (torch.bfloat16, torch.float16)
    assert a.stride() == (k, 1)
    assert b.stride() == (1, k)
    assert k % 16 == n % 16 == 0
    if scale_a.shape == (m, 1) and scale_b.shape == (1, n):
        assert scale_a.is_contiguous()
        assert scale_b.T.is_contiguous()
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)
    num_groups = -(-k // 128)
    assert (scale_a.shape, scale_a.stride()) == ((m, num_groups), (1, m))
    assert (scale_b.T.shape, scale_b.T.stride()) == ((n, num_groups), (1, n))
    # CUDABlas.cpp refuses the first, and cuBLAS itself the second.
    assert not use_fast_accum
    assert m % 4 == 0
    scaled_a = a.float() * scale_a.repeat_interleave(128, 1)[:, :k]
    return (scaled_a @ (b.float() * scale_b.repeat_interleave(128, 0)[:k])).to(out_dtype)


def _convert_weight_to_int4pack(values, inner_k_tiles):
    """int4mm.cu: `matrix_to_m16n8k16_Bint4_layout`, for each thread of a warp and each pair of tiles of K."""
    assert values.dtype == torch.uint8
    assert values.is_contiguous()
    assert inner_k_tiles in (2, 4, 8)
    assert 2 * values.shape[1] % (16 * inner_k_tiles) == 0
    tiles = values.long().view(len(values) // 8, 8, -1, 8 * inner_k_tiles)
    packed = tiles.new_empty(len(tiles), tiles.shape[2], 32, inner_k_tiles // 2)
    for thread, pair in itertools.product(range(32), range(inner_k_tiles // 2)):
        first_byte = 16 * pair + thread % 4
        four_bytes = [tiles[:, thread // 4, :, first_byte + offset] for offset in (0, 4, 8, 12)]
        parts = [(byte & 15) << 16 + 4 * index | (byte >> 4) << 4 * index for index, byte in enumerate(four_bytes)]
        packed[:, :, thread, pair] = sum(parts)
    return packed.int()


def _weight_int4pack_mm(a, packed, group_size, scales_and_zeros):
    """int4mm.cu: `_weight_int4pack_mm_cuda` and `BLayout_TC_int4`, which fills the B operand of mma.m16n8k16."""
    (m, k), n = a.shape, 8 * len(packed)
    num_pairs = packed.shape[3]
    assert m > 0
    assert (a.dtype, packed.dtype, scales_and_zeros.dtype) == (torch.bfloat16, torch.int32, torch.bfloat16)
    assert all(tensor.is_contiguous() for tensor in (a, packed, scales_and_zeros))
    assert packed.shape[1:3] == (k / (32 * num_pairs), 32)
    assert group_size in (32, 64, 128, 256)
    assert scales_and_zeros.shape == (k / group_size, n, 2)
    if a.is_meta:
        return a.new_empty(m, n)
    codes = packed.new_empty(n // 8, 8, packed.shape[1], 32 * num_pairs)
    for thread, pair, register, half in itertools.product(range(32), range(num_pairs), range(4), range(2)):
        column = 32 * pair + 8 * register + 2 * (thread % 4) + half
        codes[:, thread // 4, :, column] = packed[:, :, thread, pair] >> 4 * register + 16 * half & 15
    scales, zeros = scales_and_zeros.float().repeat_interleave(group_size, 0).unbind(2)
    weight = ((codes.view(n, k).T - 8) * scales + zeros).bfloat16()
    return (a.float() @ weight.float()).bfloat16()


def _grouped_mm(a, b, offs):
    """GroupedBlas.cpp: `_grouped_mm_cuda`, on the path that does not read the offsets on the host."""
    assert a.dtype == b.dtype == torch.bfloat16
    _check_groups(a, b, offs)
    return _multiply_groups(a.float(), b.float(), offs)


def _scaled_grouped_mm(a, b, scale_a, scale_b, offs, *, out_dtype, use_fast_accum=False):
    """GroupedBlas.cpp: `_scaled_grouped_mm_cuda` and `_check_scales_fp8_rowwise`."""
    assert a.dtype == b.dtype == FLOAT8
    assert scale_a.dtype == scale_b.dtype == torch.float32
    assert out_dtype == torch.bfloat16
    assert b.shape[1] % 16 == b.shape[2] % 16 == 0
    assert (scale_a.shape, scale_a.stride()) == ((len(a),), (1,))
    assert (scale_b.shape, scale_b.stride(1)) == ((len(b), b.shape[2]), 1)
    _check_groups(a, b, offs)
    return _multiply_groups(a.float() * scale_a[:, None], b.float() * scale_b[:, None], offs)


def _check_groups(a, b, offs):
    """GroupedMMUtils.h. With other output sizes, the result would not be contiguous."""
    assert (a.dim(), b.dim()) == (2, 3)
    assert a.stride(1) == b.stride(1) == 1
    assert a.stride(0) * a.element_size() % 16 == b.stride(2) * b.element_size() % 16 == 0
    assert b.shape[2] % 8 == 0
    assert (offs.dtype, offs.shape, offs.stride()) == (torch.int32, (len(b),), (1,))


def _multiply_groups(a, b, offs):
    out = a.new_full((len(a), b.shape[2]), torch.nan)
    for matrix, (start, end) in zip(b, itertools.pairwise([0, *offs.tolist()]), strict=True):
        assert start <= end <= len(a)
        out[start:end] = a[start:end] @ matrix
    return out.bfloat16()
