"""`make test-gpu-report`: the whole GPU report on the CPU, as it would run on a machine with no network.

That machine has a copy of the source, the wheels, and a Python with only torch, transformers and what they need.
"""

import gzip
import importlib.metadata
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from benchmarks.gpu_report import PARTS, ROOT
from benchmarks.gpu_report.wheels import PREINSTALLED
from tests.support.cluster import wait_until


def with_dependencies(names):
    found = {}
    waiting = list(names)
    while waiting:
        package = importlib.metadata.distribution(waiting.pop())
        if package.name not in found:
            found[package.name] = package
            requirements = map(Requirement, package.requires or [])
            waiting += [each.name for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    return found.values()


@pytest.fixture
def bare_python(tmp_path):
    """Its packages are links to those of this environment."""
    folder = tmp_path / "python"
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for package in with_dependencies([*PREINSTALLED, "pip", "protobuf"]):
        for name in {path.parts[0] for path in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
    return folder / "bin" / "python"


@pytest.fixture
def clone(tmp_path):
    folder = shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "build", "*.so"))
    shutil.copytree(ROOT / "build" / "rehearsal-wheels", folder / "build" / "gpu-wheels")
    return folder


def results_in(folder):
    path = folder / "report.json"
    parts = json.loads(path.read_text())["parts"] if path.exists() else {}
    return {(part, name): result for part, results in parts.items() for name, result in results.items()}


def finished_in(folder):
    return {key: result for key, result in results_in(folder).items() if result["status"] != "pending"}


@pytest.mark.timeout(900)
def test_every_part_runs_from_wheels_and_resumes_in_a_copy_of_its_folder(tmp_path, bare_python, clone):
    assert sum(path.stat().st_size for path in clone.rglob("*") if path.is_file() and path.suffix != ".pyc") < 60 << 20
    quick_interpreter = clone / "tests" / "support" / "quick_interpreter"
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home"), "PYTHONPATH": str(quick_interpreter)}
    environment |= {"PIP_NO_INDEX": "1"}

    def start(arguments):
        command = ["make", "gpu-report", "DEVICE=cpu", f"PYTHON={bare_python}", f"ARGS={arguments}"]
        return subprocess.Popen(command, cwd=clone, env=environment, stdout=sys.stdout, stderr=sys.stderr)

    first, second = tmp_path / "first", tmp_path / "second"
    with start(f"--output {first}") as call:
        try:
            wait_until(lambda: finished_in(first) or call.poll() is not None, seconds=300, interval=0.1)
        finally:
            call.terminate()
    before = finished_in(first)
    assert 0 < len(before) < len(results_in(first))
    (packages,) = (clone / "build" / "gpu-packages").iterdir()
    installed = {path.name for path in packages.iterdir()}
    assert {"fastapi", "grpc", "pytest", "peft"} <= installed
    assert not {"torch", "triton", "numpy", "google", "yaml"} & installed

    # One result is made a failure, which the next call is asked to run again.
    shutil.copytree(first, second)
    report = json.loads((second / "report.json").read_text())
    report["parts"]["roofline"]["default"]["status"] = "failed"
    (second / "report.json").write_text(json.dumps(report))
    with start(f"--output {second} --rerun failed --commit 0123abc") as call:
        assert call.wait() == 0, (second / "report.md").read_text()

    results = results_in(second)
    assert results.items() >= before.items()
    assert {key for key, result in results.items() if result["status"] != "passed"} == {("attention", "flash_attn")}
    assert {part for part, _ in results} == set(PARTS)
    report = json.loads((second / "report.json").read_text())
    assert [call["commit"] for call in report["calls"]] == ["unknown", "0123abc"]
    assert {target["verdict"] for target in report["targets"]} == {"not judged"}
    # The rehearsal has no load of 32 or of 128 streams.
    assert [target["measured"] is not None for target in report["targets"]] == [True, True, False, False, True, True]
    assert results["hand-off", "disaggregated"]["rows"][0]["kv_moved_mb"] > 0
    for (part, name), result in results.items():
        assert part != "sweep" or {"faster", "no faster"} & {row["outcome"] for row in result["rows"]}, name
    assert "This is a rehearsal" in (second / "report.md").read_text()

    files = list(second.iterdir())
    assert len([path for path in files if path.suffix == ".gz"]) == 3
    assert len(files) <= 8
    for path in files:
        text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
        assert str(tmp_path) not in text
        assert f'"{socket.gethostname()}"' not in text
