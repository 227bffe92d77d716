"""Lists the items of each part."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.gpu_report.item import Item, Row
from benchmarks.gpu_report.workloads import Workload

ATTENTION_KERNELS = ("triton_attn", "flash_attn", "torch")
_TEST_TIMEOUT = 270


def machine_item(workload: Workload) -> Item:
    return _item("machine", "description", "machine:describe", {"device": workload.device}, timeout=120)


def collection_item(workload: Workload) -> Item:
    return _item("tests", "collection", "gpu_tests:collect", {"pytest_arguments": workload.tests}, timeout=120)


def items_of_tests(collected: list[Row]) -> list[Item]:
    items = []
    for test in collected:
        group = None if test["needs_whole_gpu"] else "tests"
        options = {"expected_seconds": 20, "timeout": _TEST_TIMEOUT, "group": group}
        name = test["node_id"].removeprefix("tests/gpu/")
        items.append(_item("tests", name, "gpu_tests:run", {"node_id": test["node_id"]}, **options))
    return sorted(items, key=lambda item: item.group is None)


def measurement_items(workload: Workload, output: Path, scratch: Path) -> list[Item]:
    """`scratch` is a folder that lasts as long as the call."""
    sizes = {"workload": workload}
    items = [_item("serving", "aggregated", "serving:aggregated", sizes, expected_seconds=240)]
    for name in ("default", "deterministic"):
        arguments = sizes | {"deterministic": name == "deterministic"}
        items.append(_item("roofline", name, "roofline:measure", arguments, expected_seconds=70))
    for name in ATTENTION_KERNELS:
        arguments = sizes | {"kernel": name}
        items.append(Item("attention", name, "benchmarks.attention:measure", arguments, expected_seconds=30))
    items.append(_item("hand-off", "disaggregated", "serving:disaggregated", sizes, expected_seconds=110))
    items.append(_item("profile", "steps", "profiles:measure", sizes | {"output": output}, expected_seconds=60))
    for operation, sizes_of_operation in _sweep_operations(workload):
        name = " ".join([operation, *(f"{key}={value}" for key, value in sizes_of_operation.items())])
        arguments = sizes | {"operation": operation, "sizes": sizes_of_operation, "lock_path": scratch / "timing.lock"}
        items.append(_item("sweep", name, "sweep:sweep", arguments, expected_seconds=60, group="sweep"))
    if workload.device == "cpu":
        # A rehearsal's times mean nothing, so its items need not wait for each other.
        return [dataclasses.replace(item, group="rehearsal") for item in items]
    return items


def _sweep_operations(workload: Workload) -> Iterator[tuple[str, dict[str, Any]]]:
    for kv_dtype in workload.sweep_kv_dtypes:
        for phase in workload.sweep_attention_cases:
            yield "attention", {"phase": phase, "kv_dtype": kv_dtype}
    for num_tokens in workload.sweep_token_counts:
        for weights in workload.sweep_expert_formats:
            yield "experts", {"weights": weights, "num_tokens": num_tokens}
        for weights in workload.sweep_linear_formats:
            for layer in workload.sweep_linears:
                yield "linear", {"layer": layer, "weights": weights, "num_tokens": num_tokens}


def _item(part: str, name: str, function: str, arguments: dict[str, Any], **options: Any) -> Item:
    return Item(part, name, f"benchmarks.gpu_report.parts.{function}", arguments, **options)
