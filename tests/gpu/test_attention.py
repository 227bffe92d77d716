"""Compares the GPU's attention backends with the torch reference."""

import contextlib
import itertools
import random

import pytest
import torch

from baton import LLM
from common_engine.kernels.attention_check import AttentionKind, check_attention
from common_engine.kernels.interface import AttentionMetadata, AttentionOptions, RMSNormParams, RopeParams
from common_engine.kernels.selection import select_kernels
from common_engine.kernels.triton import attention, attention_plan
from common_engine.kernels.triton.attention_plan import PlanConfig, plan_attention
from common_engine.kernels.triton.flash_attention import FlashAttention
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.layers.rotary_embedding import compute_cos_sin_cache
from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv
from tests.support import stand_in_flash_attention
from tests.support.device import DEVICE, ON_GPU, TRITON, needs_gpu
from tests.support.models import random_prompt
from tests.support.results import errors_against, generate, in_transformers, scored
from tests.support.triton_kernels import empty_kv_cache, triton_kernels

TOLERANCES = {"bfloat16": 6e-2, "float16": 6e-3, "float32": 1e-4}
LAYER = 1
# A shape is (num_heads, num_kv_heads, head_dim, block_size).
SHAPES = [(6, 2, 64, 16), (2, 2, 24, 32), (20, 1, 6, 16), (2, 1, 256, 48)]
FLASH = {"attention_backend": "flash_attn"}


class PagedSequences:
    """Several sequences, on scattered blocks of a KV cache that starts out full of NaNs."""

    def __init__(self, kernels, dtype, shape, lengths, first_block=0, qk_norm=False, has_sinks=False, **options):
        num_heads, num_kv_heads, head_dim, block_size = shape
        layout = PageLayout(dtype, 2, num_kv_heads, head_dim, block_size)
        generator = torch.Generator().manual_seed(1)
        self._device = kernels.device.torch_device
        # A GPU's batch is padded, as it is in a graph.
        self._num_padding_rows = 2 if kernels.is_async else 0
        self._block_size = block_size
        self._blocks_per_seq = cdiv(max(lengths), block_size)
        num_blocks = self._blocks_per_seq * len(lengths)
        self._kv_cache = empty_kv_cache(kernels, first_block + num_blocks, layout.block_bytes)
        self._kv_cache[first_block:] = 0xFF
        self._block_tables = first_block + torch.randperm(num_blocks, generator=generator).int()
        self._attention = kernels.create_attention(layout, num_heads, self._kv_cache, max(lengths))
        rope = {"rope_type": "default", "rope_theta": 1e4}
        self._rope = RopeParams(torch.from_numpy(compute_cos_sin_cache(rope, head_dim, max(lengths))).to(self._device))
        if qk_norm:
            norm = RMSNormParams(torch.rand(2, head_dim, generator=generator).to(self._device) + 0.5, 0.1)
            position_scales = torch.rand(max(lengths), generator=generator).to(self._device)
            self._rope = RopeParams(self._rope.cos_sin_cache, norm, 1.5, position_scales, kv_factors=(0.5, 2.0))
        sinks = torch.randn(num_heads, generator=generator).to(self._device) + 2 if has_sinks else None
        self._options = AttentionOptions(sinks=sinks, **options)
        qkv_width = (num_heads + 2 * num_kv_heads) * head_dim
        self._qkv = [torch.randn(length, qkv_width, generator=generator) for length in lengths]

    def step(self, *chunks):
        """Each chunk is a sequence's index, and the start and the end of the positions to compute."""
        spans = []
        num_rows = 0
        for seq, start, end in chunks:
            table_offset = seq * self._blocks_per_seq
            spans.append((num_rows, end - start, start, table_offset))
            num_rows += end - start
            if self._options.sliding_window:
                # Blocks behind the window are freed in a real engine, so they are overwritten with NaNs.
                num_freed = max(start + 1 - self._options.sliding_window, 0) // self._block_size
                self._kv_cache[self._block_tables[table_offset : table_offset + num_freed].long()] = 0xFF
        spans += [(num_rows, 0, 0, 0)] * self._num_padding_rows
        metadata = AttentionMetadata(
            torch.tensor(spans, dtype=torch.int32, device=self._device),
            self._block_tables.to(self._device),
            max_query_len=max(end - start for _, start, end in chunks),
        )
        qkv = torch.cat([self._qkv[seq][start:end] for seq, start, end in chunks])
        qkv = torch.nn.functional.pad(qkv, (0, 0, 0, self._num_padding_rows), value=torch.nan).to(self._device)
        output = self._attention.store_and_attend(qkv, LAYER, metadata, self._rope, self._options)
        return output[:num_rows].float().cpu()


def assert_matches_the_reference(kernels, kv_dtype, shape, steps, tolerance, **options):
    lengths = [max(end for chunks in steps for _, _, end in chunks)] * 4
    reference = select_kernels("reference", kv_dtype.replace("float8", "float32"), 1)
    actual, expected = (PagedSequences(each, kv_dtype, shape, lengths, **options) for each in (kernels, reference))
    for chunks in steps:
        torch.testing.assert_close(actual.step(*chunks), expected.step(*chunks), atol=tolerance, rtol=0)


def splitting_kernels(dtype, monkeypatch, **options):
    """Returns kernels that split even short contexts, in prefill as in decode."""
    monkeypatch.setattr(attention, "_MIN_SPLIT_LEN_PER_ROW", 1)
    kernels = triton_kernels(dtype, **options)
    kernels.device.num_sms = max(kernels.device.num_sms, 4)
    return kernels


@pytest.fixture
def flash_attention():
    if torch.__version__ < (2, 13):
        pytest.skip("this needs torch 2.13")
    with contextlib.nullcontext() if ON_GPU else stand_in_flash_attention.installed():
        yield


@pytest.mark.parametrize(
    ("dtype", "shape"), [*zip(itertools.cycle(TOLERANCES), SHAPES, strict=False), ("float16", SHAPES[3])]
)
def test_ragged_batches_match_the_reference(monkeypatch, dtype, shape):
    prompts = [(0, 0, 46), (1, 0, 18), (2, 0, 1)]
    mixed = [(0, 46, 69), (1, 18, 19), (3, 0, 3), (2, 1, 2)]
    steps = [prompts, mixed, [(1, 19, 20), (0, 69, 70)]]
    assert_matches_the_reference(splitting_kernels(dtype, monkeypatch), dtype, shape, steps, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("kv_dtype", "options", "deterministic"),
    [
        ("float32", {"sliding_window": 21, "logits_soft_cap": 1.5, "qk_norm": True}, False),
        ("float32", {"sliding_window": 48, "is_chunked": True, "has_sinks": True}, False),
        ("float32", {"sliding_window": 5}, True),
        ("float8", {"sliding_window": 70}, False),
    ],
    ids=str,
)
def test_the_options_and_fp8_match_the_reference(monkeypatch, kv_dtype, options, deterministic):
    kernels = splitting_kernels("float32", monkeypatch, deterministic=deterministic)
    steps = [[(0, 0, 70), (1, 0, 1)], [(0, 70, 90)], [(0, 90, 99), (1, 1, 2)], [(1, 2, 3), (0, 99, 100)]]
    # On a GPU, a rounding error in a rotated key can change which FP8 value it becomes.
    tolerance = 3e-2 if kv_dtype == "float8" and ON_GPU else 1e-4
    assert_matches_the_reference(kernels, kv_dtype, (1, 1, 24, 16), steps, tolerance, **options)


def test_many_splits_are_merged_in_several_rounds(monkeypatch):
    monkeypatch.setattr(attention, "_MERGED_VALUES_PER_WARP", 32)
    kernels = splitting_kernels("float32", monkeypatch)
    steps = [[(0, 0, 90)], [(0, 90, 97)], [(0, 97, 98)]]
    assert_matches_the_reference(kernels, "float32", (3, 1, 32, 16), steps, 1e-4, has_sinks=True)
    assert not kernels._context.counters.any()


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_has_each_split_of_each_tile_once_and_stays_within_its_bounds(monkeypatch, seed):
    if not ON_GPU:
        monkeypatch.setattr(attention_plan, "_SPANS_TILE", attention_plan.tl.constexpr(4))
    rng = random.Random(seed)
    query_lens = rng.choices([0, 1, 1, 2, 3, 9], k=700 if ON_GPU else 10)
    first_rows = [0, *itertools.accumulate(query_lens)]
    spans = [(row, length, rng.choice([0, 50, 9000]), row) for row, length in zip(first_rows, query_lens, strict=False)]
    config = PlanConfig(4, *[(1, 4), (5, 99), (1, 99)][seed], target_num_items=3 * len(spans), min_split_len=16)
    spans_tensor = torch.tensor(spans, dtype=torch.int32, device=DEVICE)
    plan = plan_attention(AttentionMetadata(spans_tensor, spans_tensor, 9), sum(query_lens), config)
    items = [item for item in plan[:, :7].tolist() if item[1]]
    tiles = [
        [row + token, min(length - token, 4), position + token, table_offset]
        for row, length, position, table_offset in spans
        if config.min_query_len <= length <= config.max_query_len
        for token in range(0, length, 4)
    ]
    assert sorted(item[:4] for item in items if item[4] == 0) == tiles
    for _, same_tile in itertools.groupby(items, lambda item: item[:4]):
        splits, counts = zip(*(item[4:6] for item in same_tile), strict=True)
        assert list(splits) == list(range(counts[0]))
    partials = [first_partial + split for *_, split, num_splits, first_partial in items if num_splits > 1]
    assert 0 < len(partials) <= config.max_num_partials
    assert partials == list(range(len(partials)))


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["by bits", "by hardware"])
def test_fp8_is_rounded_and_read_as_torch_does(capability):
    values = torch.cat([(torch.arange(128) - 64) / 1024, torch.randn(128) * 300])
    kernels = triton_kernels("float32")
    kernels.device.capability = min(capability, kernels.device.capability) if ON_GPU else capability
    layout = PageLayout("float8", 1, 1, 256, 16)
    paged_attention = kernels.create_attention(layout, 1, empty_kv_cache(kernels, 1, layout.block_bytes), 1)
    spans = torch.tensor([[0, 1, 0, 0]], dtype=torch.int32, device=DEVICE)
    metadata = AttentionMetadata(spans, block_tables=spans.new_zeros(1), max_query_len=1)
    rope = RopeParams(torch.empty(1, 0, device=DEVICE))
    output = paged_attention.store_and_attend(values.repeat(1, 3).to(DEVICE), 0, metadata, rope, AttentionOptions())
    assert torch.equal(output[0].cpu(), values.clamp(-448, 448).to(torch.float8_e4m3fn).float())


LONG_STEPS = [[(0, 0, 2900), (1, 0, 130)], [(0, 2900, 2916)], [(0, 2916, 2919), (1, 130, 700), (2, 0, 1)]]
LONG_STEPS += [[(0, 2919, 2920), (1, 700, 701)], *([(0, end - 1, end)] for end in range(2921, 2950))]


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(32, 8, 128, 16), (9, 3, 64, 16), (8, 1, 256, 16), (12, 12, 80, 32)], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_long_contexts_match_the_reference(dtype, shape, deterministic):
    kernels = triton_kernels(dtype, deterministic=deterministic)
    assert_matches_the_reference(kernels, dtype, shape, LONG_STEPS, TOLERANCES[dtype])


@pytest.mark.whole_gpu
def test_attention_addresses_a_kv_cache_beyond_two_billion_elements():
    shape = (1, 1, 64, 16)
    kernels = triton_kernels("float16")
    near, far = (PagedSequences(kernels, "float16", shape, [20], first) for first in (0, 2**31 // 4096 + 1))
    for chunk in ((0, 0, 19), (0, 19, 20)):
        assert torch.equal(far.step(chunk), near.step(chunk))


def test_deterministic_attention_is_bit_identical_for_any_chunking():
    kernels = triton_kernels("float16", deterministic=True)
    alone, batched = (PagedSequences(kernels, "float16", (3, 1, 32, 16), [80, 9]) for _ in range(2))
    pieces = [batched.step((0, 0, 7)), batched.step((1, 0, 9), (0, 7, 79))[9:], batched.step((0, 79, 80))]
    assert torch.equal(torch.cat(pieces), alone.step((0, 0, 80)))


@pytest.mark.parametrize("sliding_window", [0, 5])
def test_flash_attention_matches_the_reference(flash_attention, sliding_window):
    steps = LONG_STEPS if ON_GPU else [[(0, 0, 255), (1, 0, 1)], [(1, 1, 4), (0, 255, 262)], [(0, 262, 263), (1, 4, 5)]]
    shape = (32, 8, 128, 256) if ON_GPU else (2, 1, 24, 256)
    kernels = triton_kernels("float16", **FLASH)
    assert_matches_the_reference(kernels, "float16", shape, steps, 6e-3, sliding_window=sliding_window)


def test_an_engine_with_flash_attention_enlarges_its_blocks_and_matches_transformers(flash_attention, tiny_model):
    llm = LLM(tiny_model, dtype="float16", max_model_len=16, max_num_seqs=2, **TRITON | FLASH)
    assert llm._engine.block_layout.block_size == 256
    assert errors_against(in_transformers(tiny_model), generate(llm, random_prompt(5), **scored(3))).max() < 0.03


@pytest.mark.parametrize(
    ("kv_dtype", "options", "message"),
    [
        ("float8", {}, "needs a KV cache in 16 bits, and this one is in float8"),
        ("float16", {"logits_soft_cap": 30}, "cannot cap"),
        ("float16", {"sinks": torch.zeros(1)}, "sinks"),
    ],
)
def test_flash_attention_refuses_what_it_would_get_wrong(flash_attention, monkeypatch, kv_dtype, options, message):
    monkeypatch.setattr(FlashAttention, "rotate_and_store", lambda *_: None)
    kind = AttentionKind(PageLayout(kv_dtype, 1, 1, 16, 256), 1, torch.float16, 16, AttentionOptions(**options))
    with pytest.raises(StartupError, match=message):
        check_attention(triton_kernels("float16", **FLASH), "flash_attn", kind)


def test_the_check_at_the_start_passes_a_right_backend_and_refuses_one_whose_window_is_off_by_one(monkeypatch):
    kernels = triton_kernels("float16")
    kind = AttentionKind(PageLayout("float8", 2, 1, 16, 16), 1, torch.float16, 8, AttentionOptions(sliding_window=4096))
    check_attention(kernels, "triton_attn", kind)
    attend = attention.TritonAttention.attend

    def attend_wrongly(self, qkv, layer, metadata, options):
        return attend(self, qkv, layer, metadata, options._replace(sliding_window=options.sliding_window - 1))

    monkeypatch.setattr(attention.TritonAttention, "attend", attend_wrongly)
    with pytest.raises(StartupError, match="triton_attn attention backend differs from the reference"):
        check_attention(kernels, "triton_attn", kind)
