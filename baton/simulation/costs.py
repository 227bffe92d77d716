"""The step times and capacity of a simulated node, as a real node has measured or as a GPU's data sheet implies."""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

from baton.cli.client import check, connect, without_credentials
from baton.config import ClientSettings
from baton.simulation.config import CostSettings
from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_size import ModelSize
from common_engine.config.scheduler import gpu_batch_limits
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.kv_cache.spec import KVCacheConfig
from common_engine.loading.model_config import read_config
from common_engine.scheduler.step_time import AttentionWindow, StepTime
from common_engine.support.errors import StartupError
from common_engine.support.sizes import format_size
from router.placement.node_view import Capacity, NodeCosts


class _GpuSpec(NamedTuple):
    tflops: float  # dense, in 16 bits
    gb_per_s: float
    memory_gb: float


# Where a GPU comes in several forms, these are the figures of the SXM one.
_DATA_SHEETS = {
    "H100": _GpuSpec(989, 3350, 80),
    "H200": _GpuSpec(989, 4800, 141),
    "A100": _GpuSpec(312, 2039, 80),
    "L40S": _GpuSpec(362, 864, 48),
}
# These four are assumptions, not measurements: the shares of a GPU's peaks that kernels reach, and fixed overheads.
_ARITHMETIC_SHARE = 0.6
_BANDWIDTH_SHARE = 0.8
_STEP_SECONDS = 1e-3
_SAMPLE_SECONDS = 5e-6

_GPU_BLOCK_SIZE = 16
_GPU_NUM_STATE_SLOTS = 3  # A node without speculation or pipeline stages has this many.


def costs_by_role(settings: CostSettings) -> dict[str, NodeCosts]:
    """Returns the costs of a "prefill" and of a "decode" node."""
    if settings.costs:
        costs = _measured_costs(settings.costs, settings.costs_router)
    else:
        costs = dict.fromkeys(("prefill", "decode"), _data_sheet_costs(settings))
    return {
        role: NodeCosts(
            node.step_time, _with_overrides(node.capacity, settings), settings.max_model_len or node.max_model_len
        )
        for role, node in costs.items()
    }


def _data_sheet_costs(settings: CostSettings) -> NodeCosts:
    config = read_config(Checkpoint.open(settings), settings)
    config.require_decoder("baton simulate")
    size = ModelSize(config)
    gpu_name = settings.gpu or "H100"
    data_sheet = _DATA_SHEETS[gpu_name]
    gpu = _GpuSpec(
        tflops=settings.gpu_tflops or data_sheet.tflops,
        gb_per_s=settings.gpu_gb_per_s or data_sheet.gb_per_s,
        memory_gb=settings.gpu_gb or data_sheet.memory_gb,
    )
    layout = BlockLayout(config, _GPU_BLOCK_SIZE)
    block_bytes = len(layout.groups) * layout.block_bytes
    free_bytes = gpu.memory_gb * 1e9 * settings.gpu_memory_utilization - size.weight_bytes
    if free_bytes < block_bytes:
        raise StartupError(f"{settings.model} does not fit in {gpu.memory_gb:g} GB. Choose a larger GPU.")
    kv_cache_bytes = free_bytes if settings.kv_cache_bytes is None else settings.kv_cache_bytes
    if not block_bytes <= kv_cache_bytes <= free_bytes:
        raise StartupError(
            f"--kv-cache-size must be from {format_size(block_bytes)} to {format_size(free_bytes)} here."
        )
    num_blocks = int(kv_cache_bytes // block_bytes) * len(layout.groups)
    kv_cache = KVCacheConfig(num_blocks, layout.block_size, layout.groups, _GPU_NUM_STATE_SLOTS)
    limits = gpu_batch_limits(gpu_name, gpu.memory_gb * 1e9)
    capacity = Capacity(
        block_size=layout.block_size,
        blocks=kv_cache.num_blocks_per_group,
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=limits.max_num_batched_tokens,
        # Of a long prompt, nearly all that moves is the blocks of the prefix groups.
        peer_block_seconds=kv_cache.num_prefix_groups * layout.block_bytes / settings.link_gb_per_s / 1e9,
        state_blocks=kv_cache.state_blocks_per_sequence,
    )
    return NodeCosts(_roofline_step_time(size, gpu), capacity, config.max_position_embeddings)


def _roofline_step_time(size: ModelSize, gpu: _GpuSpec) -> StepTime:
    flops = gpu.tflops * 1e12 * _ARITHMETIC_SHARE
    bytes_per_s = gpu.gb_per_s * 1e9 * _BANDWIDTH_SHARE
    # A step is assumed to read every expert.
    weight_read_seconds = (size.layer_bytes() + size.lm_head_bytes) / bytes_per_s
    seconds_per_token = 2 * size.num_layer_params(num_tokens=1) / flops
    costs = size.attention_costs
    window = AttentionWindow.of(costs)
    return StepTime(
        base=_STEP_SECONDS + weight_read_seconds,
        per_token_past_knee=seconds_per_token,
        # Each sequence of a decode step samples one token, so its recurrent state is counted here.
        per_draw=_SAMPLE_SECONDS + 2 * size.num_lm_head_params / flops + size.state_bytes_per_step / bytes_per_s,
        per_pair=sum(cost.operations_per_token for cost in costs) / flops,
        per_context=sum(cost.bytes_per_token for cost in costs) / bytes_per_s,
        knee=weight_read_seconds / seconds_per_token,
        window_size=window.size,
        window_share=window.share,
        window_pair_share=window.pair_share,
    )


def _measured_costs(source: str, router: ClientSettings | None) -> dict[str, NodeCosts]:
    advice = "Give --costs a router's URL, or its /cluster saved while a decode node is ready."
    try:
        listed = json.loads(_read_cluster_json(source, router))["nodes"]
        nodes = {node["role"]: node for node in listed if node["state"] == "ready"}
        chosen = {"decode": nodes["decode"], "prefill": nodes.get("prefill", nodes["decode"])}
        return {role: NodeCosts.of(node) for role, node in chosen.items()}
    except OSError as error:
        raise StartupError(f"Cannot read {source}: {error.strerror}. {advice}") from None
    except (ValueError, KeyError, TypeError):
        raise StartupError(
            f"{without_credentials(source)} lists no ready decode node with its costs. {advice}"
        ) from None


def _read_cluster_json(source: str, router: ClientSettings | None) -> bytes:
    if router is None:
        return Path(source).expanduser().read_bytes()
    with connect(router) as client:
        response = client.get("/cluster")
    check(response)
    return response.content


def _with_overrides(capacity: Capacity, settings: CostSettings) -> Capacity:
    scale = (settings.block_size or capacity.block_size) / capacity.block_size
    return dataclasses.replace(
        capacity,
        block_size=settings.block_size or capacity.block_size,
        blocks=max(int(capacity.blocks / scale), 1),
        peer_block_seconds=capacity.peer_block_seconds * scale,
        max_num_seqs=settings.max_num_seqs or capacity.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens or capacity.max_num_batched_tokens,
    )
