"""The size of the cache of full-size models. Where a config class's defaults are a published model's, they serve."""

import json

import pytest

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.config.model_size import ModelSize
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.loading.model_config import read_config

GEMMA4 = {"model_type": "gemma4_text", "num_attention_heads": 16, "num_key_value_heads": 8}
GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
DEEPSEEK_V4 = {"model_type": "deepseek_v4", "compress_ratios": [0, 0, *[4, 128] * 20, 4]}
QWEN3_5 = {"model_type": "qwen3_5_moe_text"}


def config_of(folder, values):
    (folder / "config.json").write_text(json.dumps(values | {"dtype": "bfloat16"}))
    return read_config(Checkpoint.open(ModelSettings(model=str(folder))))


@pytest.mark.parametrize(
    ("values", "num_bytes"),
    [
        ({"model_type": "deepseek_v3"}, 70_272),
        ({"model_type": "deepseek_v32"}, 61 * (512 + 64 + 128) * 2),
        ({"model_type": "gpt_oss"}, 36 * 8 * 64 * 4),
        (GEMMA4, (25 * 8 * 256 + 5 * 2 * 512) * 4),
        (QWEN3_5, 10 * 2 * 256 * 4),
    ],
    ids=["DeepSeek-R1", "DeepSeek-V3.2", "gpt-oss-120b", "Gemma 4 26B", "Qwen3.5-35B"],
)
def test_a_token_takes_the_bytes_that_its_architecture_needs(tmp_path, values, num_bytes):
    assert ParallelLayout().block_layout(config_of(tmp_path, values), 16).bytes_per_token == num_bytes


@pytest.mark.parametrize(
    ("values", "num_bytes"),
    [
        ({"model_type": "deepseek_v3"}, 70_272),
        (DEEPSEEK_V4, 21 * (512 + 128) * 2 // 4 + 20 * 512 * 2 // 128),
        (GEMMA4, 5 * 2 * 512 * 4),
        (QWEN3_5, 10 * 2 * 256 * 4),
    ],
    ids=["DeepSeek-R1", "DeepSeek-V4-Flash", "Gemma 4 26B", "Qwen3.5-35B"],
)
def test_the_blocks_of_the_full_attention_layers_have_no_padding(tmp_path, values, num_bytes):
    layout = ParallelLayout().block_layout(config_of(tmp_path, values), 16)
    num_full_groups = sum(group.spec.name == "full" for group in layout.groups)
    assert num_full_groups * layout.block_bytes == num_bytes * layout.block_size


def test_a_block_is_just_long_enough_to_hold_a_recurrent_state(tmp_path):
    layout = ParallelLayout().block_layout(config_of(tmp_path, QWEN3_5), 16)
    state_bytes = 4 * (32 * 128 * 128 + 3 * 8192)
    page_bytes_per_token = 2 * 256 * 4
    assert (layout.block_size - 16) * page_bytes_per_token < state_bytes <= layout.block_size * page_bytes_per_token


@pytest.mark.parametrize(
    ("values", "tp_size", "pp_size", "is_exchangeable"),
    [
        ({"model_type": "deepseek_v3"}, 8, 4, True),
        (DEEPSEEK_V4, 8, 1, True),
        ({"model_type": "gpt_oss"}, 2, 2, True),
        ({"model_type": "gpt_oss"}, 1, 4, False),
        (QWEN3_5, 2, 2, True),
        (QWEN3_5, 4, 1, False),
    ],
)
def test_parallel_nodes_keep_the_usual_blocks_where_they_can(tmp_path, values, tp_size, pp_size, is_exchangeable):
    config = config_of(tmp_path, values)
    parallel = ParallelLayout(tp_size, pp_size)
    layout = parallel.block_layout(config, 16)
    assert (not layout.parallel_variant) == is_exchangeable
    assert (layout.whole_block == ParallelLayout().block_layout(config, 16).whole_block) == is_exchangeable
    shards = {worker.shard(layout) for worker in parallel.ranks}
    assert sum(shard.num_pages for shard in shards) == layout.whole_block.num_pages


@pytest.mark.parametrize(
    ("model_type", "total", "active"),
    [
        ("deepseek_v3", 671e9, 37.5e9),
        ("gpt_oss", 117e9, 5.7e9),
        ("jamba", 51.6e9, 12.1e9),
        ("deepseek_v4", 284e9, 13.8e9),
    ],
)
def test_the_parameters_add_up_to_the_published_counts(tmp_path, model_type, total, active):
    size = ModelSize(config_of(tmp_path, {"model_type": model_type}))
    assert size.weight_bytes / 2 == pytest.approx(total, rel=0.01)
    assert size.num_layer_params(num_tokens=1) + 2 * size.num_lm_head_params == pytest.approx(active, rel=0.01)
