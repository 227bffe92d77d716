"""Judges the results against the aims for the GPU path."""

from typing import Any

from benchmarks.gpu_report.item import Row
from benchmarks.gpu_report.state import State

_SINGLE_STREAM_MS = 6.0
# The TPOT at each concurrency. PEER_CREDIT says where these come from.
_PEER_TPOT_MS = {32: 10.92, 128: 23.09}
PEER_CREDIT = (
    "One stream's target is set below the 6.44 ms a token that vLLM takes. "
    "The TPOT targets at concurrency 32 and 128 are TensorRT-LLM 1.0.0rc3's, for Llama-3.1-8B on one H100 SXM with "
    "1,024 input and 256 output tokens, as published in NVIDIA's ai-dynamo/aiconfigurator (Apache-2.0)."
)
_MAX_ATTENTION_RATIO = 1.1
_MAX_DETERMINISTIC_RATIO = 1.2
_CASE_KEYS = ("num_seqs", "query_len", "seq_len")


def judge(state: State) -> list[Row]:
    """Returns each target with its measurement, and a verdict of "met", "missed", "not run" or "not judged"."""
    speed_targets = [_single_stream(state), *(_batch(state, size) for size in _PEER_TPOT_MS)]
    speed_targets += [_attention(state), _deterministic(state)]
    targets = [_tests(state), *speed_targets]
    if state.is_rehearsal:
        return [target | {"verdict": "not judged", "note": "rehearsal"} for target in targets]
    if "H100" not in state.machine["gpu"]:
        return [targets[0], *(target | {"verdict": "not judged", "note": "needs an H100"} for target in speed_targets)]
    return targets


def attention_rows(state: State) -> list[Row]:
    return compare_attention({kernel: result.rows for kernel, result in state.parts["attention"].items()})


def compare_attention(rows_by_kernel: dict[str, list[Row]]) -> list[Row]:
    """Returns a row for each case, with every kernel's time, and Triton's as a multiple of the fastest."""
    cases: dict[tuple[int, ...], Row] = {}
    for kernel, rows in rows_by_kernel.items():
        for row in rows:
            sizes = {key: row[key] for key in _CASE_KEYS}
            case = cases.setdefault(tuple(sizes.values()), sizes)
            case[f"{kernel}_us"] = row["us"]
            if "sdpa_backend" in row:
                case["sdpa_backend"] = row["sdpa_backend"]
    for case in cases.values():
        if "triton_attn_us" in case and "torch_us" in case:
            case["triton_ratio"] = case["triton_attn_us"] / min(case[key] for key in case if key.endswith("_us"))
    return list(cases.values())


def roofline_rows(state: State) -> list[Row]:
    """Returns a row for each batch size, with the time under --deterministic beside the default's."""
    slower = {row["batch"]: row["step_ms"] for row in state.rows("roofline", "deterministic") if "batch" in row}
    rows = [dict(row) for row in state.rows("roofline", "default") if "batch" in row]
    for row in rows:
        if row["batch"] in slower:
            row["deterministic_ms"] = slower[row["batch"]]
            row["deterministic_ratio"] = slower[row["batch"]] / row["step_ms"]
    return rows


def _target(name: str, is_met: bool | None = None, measured: Any = None, note: str = "") -> Row:
    verdict = {True: "met", False: "missed", None: "not run"}[is_met]
    return {"target": name, "measured": measured, "verdict": verdict, "note": note}


def _tests(state: State) -> Row:
    counts = state.counts("tests")
    measured = ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) or None
    if counts["failed"]:
        return _target("All tests pass", False, measured)
    return _target("All tests pass", True if counts["passed"] and not counts["pending"] else None, measured)


def _tpot_ms(state: State, concurrency: int) -> float | None:
    """The server's log is checked last, so the rows of an item that has not passed may hide a fault."""
    if not state.counts("serving")["passed"]:
        return None
    return next((row["tpot_mean_ms"] for row in state.rows("serving") if row["concurrency"] == concurrency), None)


def _single_stream(state: State) -> Row:
    name = f"One stream: TPOT in ms, under {_SINGLE_STREAM_MS}"
    tpot = _tpot_ms(state, 1)
    return _target(name) if tpot is None else _target(name, tpot < _SINGLE_STREAM_MS, tpot)


def _batch(state: State, concurrency: int) -> Row:
    name = f"Concurrency {concurrency}: TPOT in ms, at most {_PEER_TPOT_MS[concurrency]}"
    tpot = _tpot_ms(state, concurrency)
    return _target(name) if tpot is None else _target(name, tpot <= _PEER_TPOT_MS[concurrency], tpot)


def _attention(state: State) -> Row:
    name = f"Attention: at most {_MAX_ATTENTION_RATIO} times torch's fastest kernel"
    cases = [row for row in attention_rows(state) if "triton_ratio" in row]
    if not cases:
        return _target(name)
    worst = max(cases, key=lambda row: row["triton_ratio"])
    note = "worst case: {num_seqs} x {query_len} over {seq_len}".format(**worst)
    if worst["triton_ratio"] > _MAX_ATTENTION_RATIO:
        return _target(name, False, worst["triton_ratio"], note)
    # A case or a kernel that has yet to be timed could still miss the target.
    counts = state.counts("attention")
    return _target(name, None if counts["pending"] or counts["failed"] else True, worst["triton_ratio"], note)


def _deterministic(state: State) -> Row:
    name = f"--deterministic: under {_MAX_DETERMINISTIC_RATIO} times the decode step"
    steps = [row for row in roofline_rows(state) if "deterministic_ratio" in row]
    if not steps:
        return _target(name)
    worst = max(steps, key=lambda row: row["deterministic_ratio"])
    ratio = worst["deterministic_ratio"]
    return _target(name, ratio < _MAX_DETERMINISTIC_RATIO, ratio, f"worst case: batch {worst['batch']}")
