"""What a simulated node costs: as a real one has measured, or as a GPU's data sheet implies."""

import dataclasses
import json
from pathlib import Path

from baton.cli.client import check, connect, without_credentials
from baton.config import ClientSettings
from baton.simulation.config import CostSettings
from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_size import ModelSize
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.loading.model_config import read_config
from common_engine.scheduler.step_time import StepTime
from common_engine.support.errors import StartupError
from common_engine.support.sizes import format_size
from router.placement.node_view import Capacity, NodeCosts

# Dense 16-bit TFLOP/s, GB/s and GB, of the SXM parts where there are several.
_DATA_SHEETS = {"H100": (989, 3350, 80), "H200": (989, 4800, 141), "A100": (312, 2039, 80), "L40S": (362, 864, 48)}
# Assumptions, since no GPU has been measured: the shares of the peaks that kernels reach, and a step's overhead.
_ARITHMETIC_SHARE = 0.6
_BANDWIDTH_SHARE = 0.8
_STEP_SECONDS = 1e-3
_DRAW_SECONDS = 5e-6
_GPU_SEQUENCES = 256
_GPU_TOKENS = 2048


def costs_by_role(settings: CostSettings) -> dict[str, NodeCosts]:
    if settings.costs:
        costs = _measured(settings.costs, settings.costs_router)
    else:
        costs = dict.fromkeys(("prefill", "decode"), _derived(settings))
    return {
        role: NodeCosts(own.step_time, _adjusted(own.capacity, settings), settings.max_model_len or own.max_model_len)
        for role, own in costs.items()
    }


def _derived(settings: CostSettings) -> NodeCosts:
    model = read_config(Checkpoint.open(settings), settings)
    given = (settings.gpu_tflops, settings.gpu_gb_per_s, settings.gpu_gb)
    sheet = _DATA_SHEETS[settings.gpu or "H100"]
    tflops, bandwidth, memory = (own or usual for own, usual in zip(given, sheet, strict=True))
    flops = tflops * 1e12 * _ARITHMETIC_SHARE
    bandwidth = bandwidth * 1e9 * _BANDWIDTH_SHARE
    size = ModelSize(model)
    block_bytes = PageLayout.of(model, 16).block_bytes
    # A step is taken to read every expert.
    reading = (size.layer_bytes() + size.lm_head_bytes) / bandwidth
    per_token = 2 * size.num_layer_params(1) / flops
    step_time = StepTime(
        base=_STEP_SECONDS + reading,
        per_token_past_knee=per_token,
        per_draw=_DRAW_SECONDS + 2 * size.num_lm_head_params / flops,
        per_pair=size.attention_flops_per_pair / flops,
        per_context=block_bytes / 16 / bandwidth,
        knee=reading / per_token,
    )
    free = memory * 1e9 * settings.gpu_memory_utilization - size.weight_bytes
    if free < block_bytes:
        raise StartupError(f"{settings.model} does not fit in {memory:g} GB. Choose a larger GPU.")
    kv_bytes = free if settings.kv_cache_bytes is None else settings.kv_cache_bytes
    if not block_bytes <= kv_bytes <= free:
        raise StartupError(f"--kv-cache-size must be from {format_size(block_bytes)} to {format_size(free)} here.")
    blocks = int(kv_bytes // block_bytes)
    capacity = Capacity(16, blocks, _GPU_SEQUENCES, _GPU_TOKENS, block_bytes / settings.link_gb_per_s / 1e9)
    return NodeCosts(step_time, capacity, model.max_position_embeddings)


def _measured(source: str, router: ClientSettings | None) -> dict[str, NodeCosts]:
    advice = "Give --costs a router's URL, or its /cluster saved while a decode node is ready."
    try:
        listed = json.loads(_read(source, router))["nodes"]
        nodes = {node["role"]: node for node in listed if node["state"] == "ready"}
        chosen = {"decode": nodes["decode"], "prefill": nodes.get("prefill", nodes["decode"])}
        return {role: NodeCosts.of(node) for role, node in chosen.items()}
    except OSError as error:
        raise StartupError(f"Cannot read {source}: {error.strerror}. {advice}") from None
    except (ValueError, KeyError, TypeError):
        raise StartupError(
            f"{without_credentials(source)} lists no ready decode node with its costs. {advice}"
        ) from None


def _read(source: str, router: ClientSettings | None) -> bytes:
    if router is None:
        return Path(source).expanduser().read_bytes()
    with connect(router) as client:
        response = client.get("/cluster")
    check(response)
    return response.content


def _adjusted(capacity: Capacity, settings: CostSettings) -> Capacity:
    scale = (settings.block_size or capacity.block_size) / capacity.block_size
    return dataclasses.replace(
        capacity,
        block_size=settings.block_size or capacity.block_size,
        blocks=max(int(capacity.blocks / scale), 1),
        peer_block_seconds=capacity.peer_block_seconds * scale,
        max_num_seqs=settings.max_num_seqs or capacity.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens or capacity.max_num_batched_tokens,
    )
