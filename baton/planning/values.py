"""Writes a deployment as values for the Helm chart, and as flags of `baton simulate`."""

from pathlib import Path
from typing import Any

import yaml

from baton.planning.config import PlanSettings
from baton.planning.deployments import Deployment, Pool
from common_engine.config.fields import flag
from common_engine.support.math import cdiv
from router.config import SloSettings

_SLO_KEYS = {"slo_ttft_ms": "ttftMs", "slo_ttft_ms_per_1k_tokens": "ttftMsPer1kTokens", "slo_tpot_ms": "tpotMs"}
# These settings of the plan are also the nodes'.
_ENGINE_SETTINGS = (
    *("dtype", "kv_cache_dtype", "quantization", "hf_overrides", "trust_remote_code", "language_model_only"),
    *("block_size", "gpu_memory_utilization", "kv_cache_size", "max_model_len"),
)


def slo_values(settings: SloSettings) -> dict[str, float]:
    return {key: getattr(settings, name) for name, key in _SLO_KEYS.items() if getattr(settings, name)}


def helm_values(deployment: Deployment, settings: PlanSettings) -> str:
    is_local = Path(settings.model).expanduser().is_dir()
    model = {"name": Path(settings.model).resolve().name if is_local else settings.model}
    if settings.revision:
        model["revision"] = settings.revision
    changed = {name: getattr(settings, name) for name in _ENGINE_SETTINGS}
    changed = {name: value for name, value in changed.items() if value != getattr(PlanSettings, name)}
    values = {
        "model": model,
        "slo": slo_values(settings),
        "flags": _as_flags({"device": "cuda"} | changed),
        "prefill": {"replicas": 0},
    }
    for role, pool in deployment.pools.items():
        values[role] = _pool_values(pool, settings.gpu_spec.gpus_per_host)
    comments = [f"# `baton plan` chose these by simulation, for {deployment.num_gpus} x {settings.gpu_spec.name}."]
    if deployment.prefill:
        comments.append(
            f"# The plan assumes KV transfers of {settings.link_gb_per_s:g} GB/s for each GPU. "
            "Add the connector and the network of k8s/examples/gpu-rdma.yaml."
        )
    if is_local:
        comments.append("# The model was a local folder. Set model.name to its name on the hub, or give model.folder.")
    return "\n".join([*comments, yaml.safe_dump(values, sort_keys=False)])


def simulate_flags(deployment: Deployment) -> str:
    """Returns the flags that give `baton simulate` these pools."""
    words = [] if deployment.prefill else ["--prefill 0"]
    for role, pool in deployment.pools.items():
        words.append(f"--{role} {pool.num_nodes}")
        for name, value in pool.layout.flags.items():
            option = flag(f"{role}_{name}" if deployment.prefill else name)
            words.append(option if value is True else f"{option} {value}")
    return " ".join(words)


def _pool_values(pool: Pool, gpus_per_host: int) -> dict[str, Any]:
    num_gpus = pool.layout.costs.num_gpus
    num_hosts = cdiv(num_gpus, gpus_per_host)
    return {
        "replicas": pool.num_nodes,
        "flags": _as_flags(({"nnodes": num_hosts} if num_hosts > 1 else {}) | pool.layout.flags),
    }


def _as_flags(settings: dict[str, Any]) -> dict[str, Any]:
    return {flag(name).removeprefix("--"): value for name, value in settings.items()}
