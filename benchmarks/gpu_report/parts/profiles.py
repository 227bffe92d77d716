"""Traces an engine's steps with torch's profiler, scheduler and sampler included."""

import gzip
import itertools
import json
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_report.files import write_atomically
from benchmarks.gpu_report.item import Failed, Row
from benchmarks.gpu_report.parts.model import engine_settings
from benchmarks.gpu_report.workloads import Workload
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.engine_builder import load_engine
from common_engine.protocol.events import Event, Failure, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request

# These are the categories of the events that keep a device busy. In a rehearsal, torch's operators stand in.
_BUSY_CATEGORIES = {"cuda": ("kernel", "gpu_memcpy", "gpu_memset"), "cpu": ("cpu_op",)}
# A trace's other keys include the host's name and a path.
_TRACE_KEYS = ("schemaVersion", "deviceProperties", "displayTimeUnit", "baseTimeNanoseconds", "traceEvents")
_NUM_TOP_KERNELS = 12
_MAX_NAME_CHARACTERS = 100


class _Requests:
    def __init__(self, workload: Workload) -> None:
        # The prompt that is profiled takes exactly one step.
        settings = EngineSettings(**engine_settings(workload), max_num_batched_tokens=workload.profile_prompt_len)
        self._engine = load_engine(settings, Checkpoint.open(settings), owns_process=True)
        self._ids = itertools.count()
        self._running: set[int] = set()
        self._decoding: set[int] = set()

    def add(self, prompt_len: int, max_tokens: int | None = None) -> None:
        prompt = random.choices(range(self._engine.limits.vocab_size), k=prompt_len)
        max_tokens = max_tokens or min(self._engine.limits.context - prompt_len, 1024)
        request_id = next(self._ids)
        self._engine.add_request(
            request_id, Request(prompt, SamplingParams(temperature=0, seed=0, max_tokens=max_tokens))
        )
        self._running.add(request_id)

    def step(self, num_steps: int = 1) -> None:
        for _ in range(num_steps):
            self._engine.step(self._on_events)

    def step_until_all_decode(self) -> None:
        while self._running - self._decoding:
            self.step()

    def abort_all(self) -> None:
        while self._running:
            self._engine.abort_request(self._running.pop())
        while self._engine.step(self._on_events):
            pass

    def _on_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Failure):
                raise Failed(event.message)
            if isinstance(event, Token):
                self._decoding.add(event.request_id)


def measure(workload: Workload, output: Path) -> Iterator[Row]:
    requests = _Requests(workload)

    def profile(name: str, num_steps: int, work: Callable[[], None]) -> Row:
        trace = _trace(work, workload.device)
        file_name = f"trace-{name}.json.gz"
        write_atomically(output / file_name, gzip.compress(json.dumps(trace).encode()))
        events = [event for event in trace["traceEvents"] if event.get("cat") in _BUSY_CATEGORIES[workload.device]]
        return {"step": name, "trace": file_name} | summarize(events, num_steps)

    num_steps = workload.profile_num_steps
    for batch_size in workload.profile_batch_sizes:
        for _ in range(batch_size):
            requests.add(workload.input_len)
        requests.step_until_all_decode()
        yield profile(f"decode-{batch_size}", num_steps, lambda: requests.step(num_steps))
        requests.abort_all()

    def prefill() -> None:
        requests.add(workload.profile_prompt_len, max_tokens=1)
        requests.step_until_all_decode()

    prefill()
    yield profile(f"prefill-{workload.profile_prompt_len}", 1, prefill)


def _trace(work: Callable[[], None], device: str) -> dict[str, Any]:
    activities = [torch.profiler.ProfilerActivity.CPU]
    if device == "cuda":
        activities.append(torch.profiler.ProfilerActivity.CUDA)
        # A step that is still in flight would be traced in part.
        torch.cuda.synchronize()
    with torch.profiler.profile(activities=activities) as profiler:
        work()
        if device == "cuda":
            torch.cuda.synchronize()
    path = Path(tempfile.mkdtemp(), "trace.json")
    profiler.export_chrome_trace(str(path))
    return {key: value for key, value in json.loads(path.read_text()).items() if key in _TRACE_KEYS}


def summarize(events: list[Row], num_steps: int) -> Row:
    """The idle share is that of the time from the first event's start to the last one's end in which none runs."""
    if not events:
        raise Failed("The profiler recorded no kernel. Is CUPTI, which comes with torch, allowed on this machine?")
    events = sorted(events, key=lambda event: event["ts"])
    start = end = events[0]["ts"]
    idle = 0.0
    durations: Counter[str] = Counter()
    for event in events:
        idle += max(event["ts"] - end, 0)
        end = max(end, event["ts"] + event["dur"])
        durations[event["name"]] += event["dur"]
    counts = Counter(event["name"] for event in events)
    kernels = [
        {
            "kernel": name[:_MAX_NAME_CHARACTERS],
            "calls_per_step": counts[name] / num_steps,
            "us_per_step": duration / num_steps,
            "percent_of_step": 100 * duration / (end - start),
        }
        for name, duration in durations.most_common(_NUM_TOP_KERNELS)
    ]
    return {
        "step_ms": (end - start) / num_steps / 1e3,
        "kernels_per_step": len(events) / num_steps,
        "percent_idle": 100 * idle / (end - start),
        "kernels": kernels,
    }
