"""Runs `baton bench serve` against `baton up`, with the commands that a user would type."""

import contextlib
import json
import queue
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import httpx

from benchmarks.gpu_report.item import Failed, Row
from benchmarks.gpu_report.parts.model import engine_settings
from benchmarks.gpu_report.workloads import Load, Workload
from tests.support.cluster import BATON, flags

_COUNTERS = ("kv_bytes_received", "kv_fetch_failures")
_SUCCESSFUL_REQUEST = re.compile(r"request id=.* status=200")
# A cluster gets past a step that fails or a node that dies, so its clients may see neither.
_HIDDEN_FAULT = re.compile(r"(WARNING|ERROR) +A step|Restarting |Traceback")


def aggregated(workload: Workload) -> Iterator[Row]:
    with _baton_up(workload, prefill=0) as url:
        for load in workload.serving_loads:
            yield _bench_serve(workload, url, load)


def disaggregated(workload: Workload) -> Iterator[Row]:
    num_layers = workload.model_config["num_hidden_layers"]
    bytes_per_prompt = workload.input_len * num_layers * workload.kv_bytes_per_token_and_layer
    with _baton_up(workload, prefill=1, placement="remote") as url:
        for load in workload.hand_off_loads:
            before = _decode_counters(url)
            row = _bench_serve(workload, url, load)
            rise = {name: value - before[name] for name, value in _decode_counters(url).items()}
            check_kv_moved(rise, load.num_prompts * bytes_per_prompt)
            yield row | {"kv_moved_mb": rise["kv_bytes_received"] / 1e6}


def check_kv_moved(rise: dict[str, int], prompt_bytes: int) -> None:
    """A decode node computes whatever KV it cannot fetch, so requests succeed even if the connector is broken."""
    if rise["kv_fetch_failures"]:
        raise Failed(f"{rise['kv_fetch_failures']} KV transfers failed.")
    # It computes the last block of each prompt itself.
    if rise["kv_bytes_received"] < 0.9 * prompt_bytes:
        raise Failed(f"Only {rise['kv_bytes_received']} of the prompts' {prompt_bytes} bytes of KV moved.")


@contextlib.contextmanager
def _baton_up(workload: Workload, **settings: Any) -> Iterator[str]:
    """Yields the router's URL."""
    settings = engine_settings(workload) | {"decode": 1, "port": 0} | settings
    command = [*BATON, "up", settings.pop("model"), *flags(settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
        log = LauncherLog(launcher.stdout)
        try:
            yield log.wait_for_url()
            log.check()
        finally:
            launcher.send_signal(signal.SIGINT)
            log.wait_for_end()


class LauncherLog:
    """Reads the output of `baton up`, and passes it on to the item's log, less the requests that succeeded."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._url: queue.Queue[str | None] = queue.Queue()
        self._last_line = ""
        self._faults: list[str] = []
        self._thread = threading.Thread(target=self._read, args=(lines,), daemon=True)
        self._thread.start()

    def wait_for_url(self) -> str:
        if url := self._url.get():
            return url
        raise Failed(f"`baton up` ended before it was ready: {self._last_line}")

    def wait_for_end(self) -> None:
        self._thread.join()

    def check(self) -> None:
        if self._faults:
            raise Failed(f"Every request succeeded, but `baton up` logged this: {self._faults[0]}")

    def _read(self, lines: Iterable[str]) -> None:
        for line in lines:
            if not _SUCCESSFUL_REQUEST.search(line):
                print(line, end="")
            self._last_line = line.strip() or self._last_line
            if banner := re.search(r"serving \S+ at (\S+)", line):
                self._url.put(banner[1])
            if _HIDDEN_FAULT.search(line):
                self._faults.append(line.strip())
        self._url.put(None)


def _bench_serve(workload: Workload, url: str, load: Load) -> Row:
    path = Path(tempfile.mkdtemp(), "results.json")
    lengths = {"input_len": workload.input_len, "output_len": workload.output_len}
    settings = {"url": url, "max_concurrency": load.concurrency, "num_prompts": load.num_prompts, **lengths}
    settings |= {"vocab_size": workload.model_config["vocab_size"], "output_json": path}
    if subprocess.run([*BATON, "bench", "serve", *flags(settings)]).returncode:
        raise Failed(f"`baton bench serve` failed at concurrency {load.concurrency}. The log says why.")
    results = json.loads(path.read_text())
    # A note tells of failed requests or short completions, either of which would flatter the times.
    if results["notes"]:
        raise Failed(f"At concurrency {load.concurrency}: {' '.join(results['notes'])}")
    (totals,) = results["totals"]
    latencies = {row["latency"]: row for row in results["latencies"]}
    return {
        "concurrency": load.concurrency,
        "requests": totals["requests"],
        **lengths,
        "output_tokens_per_s": totals["output_tokens_per_s"],
        "ttft_mean_ms": latencies["ttft"]["mean_ms"],
        "tpot_mean_ms": latencies["tpot"]["mean_ms"],
        "itl_p50_ms": latencies["gap"]["p50_ms"],
        "itl_p99_ms": latencies["gap"]["p99_ms"],
    }


def _decode_counters(url: str) -> dict[str, int]:
    nodes = httpx.get(f"{url}/cluster", trust_env=False, timeout=30).raise_for_status().json()["nodes"]
    (decode_node,) = (node for node in nodes if node["role"] == "decode")
    return {name: decode_node[name] for name in _COUNTERS}
