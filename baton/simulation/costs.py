"""What a simulated node costs: as a real one has measured, or as a GPU's data sheet implies."""

import dataclasses
import json
from pathlib import Path

from baton.client import check, connect
from baton.config import ClientSettings
from baton.simulation.config import CostSettings
from common_engine.checkpoint import Checkpoint
from common_engine.errors import StartupError
from common_engine.kernels.pages import PageLayout
from common_engine.models.catalog import read_config
from common_engine.scheduling.step_time import StepTime
from router.planning.node_view import Capacity, NodeCosts

# Dense 16-bit TFLOP/s, GB/s and GB, of the SXM parts where there are several.
_DATA_SHEETS = {"H100": (989, 3350, 80), "H200": (989, 4800, 141), "A100": (312, 2039, 80), "L40S": (362, 864, 48)}
# Assumptions, since no GPU has been measured: the shares of the peaks that kernels reach, and a step's overhead.
_ARITHMETIC_SHARE, _BANDWIDTH_SHARE, _MEMORY_SHARE = 0.6, 0.8, 0.9
_STEP_SECONDS, _DRAW_SECONDS = 1e-3, 5e-6
_GPU_SEQUENCES, _GPU_TOKENS = 256, 2048


def costs_by_role(settings: CostSettings, **limits: int | None) -> dict[str, NodeCosts]:
    """`limits` replace the nodes' own, unless they are None."""
    costs = _measured(settings.costs) if settings.costs else dict.fromkeys(("prefill", "decode"), _derived(settings))
    return {role: own._replace(capacity=_adjusted(own.capacity, settings, limits)) for role, own in costs.items()}


def _derived(settings: CostSettings) -> NodeCosts:
    model = read_config(Checkpoint.open(settings))
    given, sheet = (settings.gpu_tflops, settings.gpu_gb_per_s, settings.gpu_gb), _DATA_SHEETS[settings.gpu or "H100"]
    tflops, bandwidth, memory = (own or usual for own, usual in zip(given, sheet, strict=True))
    flops, bandwidth = tflops * 1e12 * _ARITHMETIC_SHARE, bandwidth * 1e9 * _BANDWIDTH_SHARE
    head, block_bytes = model.head_weights, PageLayout.of(model, 16).block_bytes
    # A step is taken to read every expert.
    reading, per_token = (model.layer_bytes() + model.head_bytes) / bandwidth, 2 * model.layer_weights(1) / flops
    step_time = StepTime(
        base=_STEP_SECONDS + reading,
        per_token_past_knee=per_token,
        per_draw=_DRAW_SECONDS + 2 * head / flops,
        per_pair=model.operations_per_pair / flops,
        per_context=block_bytes / 16 / bandwidth,
        knee=reading / per_token,
    )
    blocks = int((memory * 1e9 * _MEMORY_SHARE - model.weight_bytes) // block_bytes)
    if blocks < 1:
        raise StartupError(f"{settings.model} does not fit in {memory:g} GB. Choose a larger GPU.")
    capacity = Capacity(16, blocks, _GPU_SEQUENCES, _GPU_TOKENS, block_bytes / settings.link_gb_per_s / 1e9)
    return NodeCosts(step_time, capacity, model.max_positions)


def _measured(source: str) -> dict[str, NodeCosts]:
    advice = "Give --costs a router's URL, or its /cluster saved while a decode node is ready."
    try:
        nodes = {node["role"]: node for node in json.loads(_read(source))["nodes"] if node["state"] == "ready"}
        chosen = {"decode": nodes["decode"], "prefill": nodes.get("prefill", nodes["decode"])}
        return {role: NodeCosts.of(node) for role, node in chosen.items()}
    except OSError as error:
        raise StartupError(f"Cannot read {source}: {error.strerror}. {advice}") from None
    except (ValueError, KeyError, TypeError):
        raise StartupError(f"{source} lists no ready decode node with its costs. {advice}") from None


def _read(source: str) -> bytes:
    if "://" not in source:
        return Path(source).read_bytes()
    with connect(ClientSettings(url=source.removesuffix("/cluster"))) as client:
        response = client.get("/cluster")
    if response.status_code == 401:
        raise StartupError("That router wants an API key. Save its /cluster to a file, and give --costs the file.")
    check(response)
    return response.content


def _adjusted(capacity: Capacity, settings: CostSettings, limits: dict[str, int | None]) -> Capacity:
    scale = (settings.block_size or capacity.block_size) / capacity.block_size
    return dataclasses.replace(
        capacity,
        block_size=settings.block_size or capacity.block_size,
        blocks=max(int(capacity.blocks / scale), 1),
        peer_block_seconds=capacity.peer_block_seconds * scale,
        **{name: limit for name, limit in limits.items() if limit},
    )
