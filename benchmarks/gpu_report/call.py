"""One call of the report: loads the state, runs what is pending until the time limit, and saves after each item."""

import argparse
import contextlib
import dataclasses
import datetime
import hashlib
import math
import signal
import subprocess
import tempfile
import tomllib
from pathlib import Path

from benchmarks.gpu_report import PARTS, ROOT, ReportError, markdown, plan
from benchmarks.gpu_report.files import JSON_REPORT, write_reports
from benchmarks.gpu_report.item import Item, Result, Row
from benchmarks.gpu_report.runner import Runner, process_context
from benchmarks.gpu_report.state import State
from benchmarks.gpu_report.workloads import ON_GPU, REHEARSAL, Workload

# A test that is not marked `whole_gpu` may take this much of the GPU's memory, with its CUDA context.
_GPU_GIB_PER_JOB = 5
_HOST_GIB_PER_JOB = 4


def run_call(options: argparse.Namespace, start_time: float) -> int:
    """Returns the exit status, which is 1 if one of the chosen items has failed, in this call or an earlier one."""
    workload = ON_GPU if options.device == "cuda" else REHEARSAL
    deadline = start_time + (options.time_limit or math.inf)
    runner = Runner(process_context(cold_starts=options.cold_starts), deadline)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    state = State.load(options.output / JSON_REPORT, _describe_machine(runner, workload))
    state.calls.append(_describe_call(options.commit))
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        write_reports(state, options.output)
    except OSError as error:
        raise ReportError(f"--output cannot be written to ({error}).") from None
    with tempfile.TemporaryDirectory(prefix="baton-report-") as scratch:
        items = plan.measurement_items(workload, options.output, Path(scratch))
        for part in set(PARTS) - {"tests"}:
            state.plan(part, items)
        collection = []
        if "tests" in options.parts:
            tests, collection = _collect_tests(runner, workload, state)
            items = tests + items
        chosen = [item for item in items if item.part in options.parts and options.match.search(item.name)]
        if not chosen and not collection:
            raise ReportError(f"No item of these parts has {options.match.pattern!r} in its name. Check --match.")
        for item in chosen:
            if options.rerun in ("all", state.result_of(item).status):
                state.forget(item)
        was_interrupted = _run_pending(runner, chosen, state, options)
    statuses = [state.result_of(item).status for item in chosen + collection]
    if "pending" in statuses:
        cause = (
            "The call was interrupted" if was_interrupted else "The time that was left would not do for the next item"
        )
        without = ", without --rerun" if options.rerun else ""
        print(f"\n{cause}. Chosen items still pending: {statuses.count('pending')}. Call again{without}.")
    print(f"\nThe report is report.md and report.json in {options.output}.\n\n{markdown.summary(state)}")
    return 130 if was_interrupted else int("failed" in statuses)


def _run_pending(runner: Runner, chosen: list[Item], state: State, options: argparse.Namespace) -> bool:
    """Returns whether a signal stopped it."""
    pending = [item for item in chosen if state.result_of(item).status == "pending"]
    try:
        write_reports(state, options.output)
        with contextlib.closing(runner.run(pending, options.jobs or _default_jobs(state.machine))) as results:
            for item, result in results:
                state.record(item, result)
                write_reports(state, options.output)
                print(f"{result.status:8}{result.seconds:6.1f} s  {item.part}: {item.name}", flush=True)
    except KeyboardInterrupt:
        write_reports(state, options.output)
        return True
    return False


def _run_one(runner: Runner, item: Item) -> Result:
    results = [result for _, result in runner.run([item])]
    if not results or results[0].status == "pending":
        raise ReportError("The time was up before the first item could start. Raise --time-limit.")
    return results[0]


def _describe_machine(runner: Runner, workload: Workload) -> Row:
    result = _run_one(runner, plan.machine_item(workload))
    if result.status != "passed":
        raise ReportError(f"{result.reason}\n{result.log}".strip())
    return result.rows[0]


def _collect_tests(runner: Runner, workload: Workload, state: State) -> tuple[list[Item], list[Item]]:
    """Returns the tests, and the item that collected them if that has failed. Each call collects them afresh."""
    collection = plan.collection_item(workload)
    result = _run_one(runner, collection)
    tests = plan.items_of_tests(result.rows)
    if result.status == "passed":
        state.plan("tests", tests)
        return tests, []
    # The tests of a file that cannot be imported keep their results.
    state.parts["tests"] = {item.name: Result() for item in tests} | state.parts["tests"]
    state.record(collection, dataclasses.replace(result, rows=[]))
    return tests, [collection]


def _default_jobs(machine: Row) -> int:
    limits = [machine["cores"], machine["host_memory_gib"] // _HOST_GIB_PER_JOB]
    if machine["gpu"]:
        limits.append(machine["gpu_memory_gib"] // _GPU_GIB_PER_JOB)
    return max(int(min(limits)), 1)


def _describe_call(commit: str | None) -> Row:
    date = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
    return {"date": date, "commit": commit or _git_commit(), "source": _source_digest()}


def _git_commit() -> str:
    command = ["git", f"--git-dir={ROOT / '.git'}", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _source_digest() -> str:
    """Unlike the commit, this tells apart the states of a tree that is being mended, and needs no git."""
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]["wheel"]["packages"]
    paths = [path for package in [*packages, "benchmarks", "tests"] for path in (ROOT / package).rglob("*")]
    digest = hashlib.sha256()
    for path in sorted(path for path in paths if path.suffix in (".py", ".jsonl")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
