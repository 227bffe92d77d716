"""Fetches the wheels that a machine with no network may lack, and installs there the ones that it does lack."""

import argparse
import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from urllib.parse import unquote

from benchmarks.gpu_report import ROOT, ReportError

DEFAULT_FOLDER = ROOT / "build" / "gpu-wheels"
# The machine must have these. They are large, or must match its driver or its transformers.
PREINSTALLED = ("torch", "triton", "numpy", "transformers", "huggingface-hub", "safetensors", "tokenizers")
_FOR_TESTS = ("hypothesis", "pillow", "pytest", "pytest-asyncio", "pytest-timeout")
# The tests save adapters with these. They require torch, so pip must not follow their dependencies.
_WITHOUT_DEPENDENCIES = ("accelerate", "peft")
# The wheels run on this glibc, 2.31, and on later ones. llguidance has none for an older one.
_GLIBC_MINOR = 31


def requirements() -> list[str]:
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [each for each in dependencies if _name(each) not in PREINSTALLED] + list(_FOR_TESTS)


def fetch(folder: Path, python_version: str, architecture: str) -> None:
    # pip takes only the platform tags that it is given, and not the older ones that they imply.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, _GLIBC_MINOR + 1))]
    with tempfile.TemporaryDirectory() as fetched:
        download = ["download", "--dest", fetched, "--constraint", str(ROOT / "constraints.txt")]
        download += ["--only-binary=:all:", f"--python-version={python_version}"]
        download += [f"--platform={tag}_{architecture}" for tag in tags]
        _pip(*download, *requirements())
        _pip(*download, "--no-deps", *_WITHOUT_DEPENDENCIES)
        for old_wheel in folder.glob("*.whl"):
            old_wheel.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        for wheel in Path(fetched).iterdir():
            shutil.move(wheel, folder)


def install_missing(folder: Path) -> Path:
    """Returns a private folder with the packages that this Python lacks, or has in a version too old for Baton."""
    wheel_names = sorted(wheel.name for wheel in folder.glob("*.whl"))
    if not wheel_names:
        raise ReportError(f"There are no wheels in {folder}. Run `make gpu-wheels` on a machine with a network.")
    installed = sorted(f"{each.name} {each.version}" for each in importlib.metadata.distributions())
    key = hashlib.sha256(repr([sys.version, installed, wheel_names, requirements()]).encode()).hexdigest()
    site = ROOT / "build" / "gpu-packages" / key[:12]
    if site.exists():
        return site
    install = ["install", "--isolated", "--no-index", "--no-cache-dir", "--find-links", str(folder)]
    # With --target, pip ignores what is installed, so a dry run without it decides what is missing.
    plan = json.loads(_pip(*install, "--dry-run", "--report=-", *requirements(), offline=True))
    missing = [str(folder / Path(unquote(each["download_info"]["url"])).name) for each in plan["install"]]
    missing += [name for name in _WITHOUT_DEPENDENCIES if not _is_installed(name)]
    unfinished = site.with_suffix(f".{os.getpid()}")
    unfinished.mkdir(parents=True)
    if missing:
        print(f"Installing {len(missing)} packages from {folder.name}, for this report only.", flush=True)
        _pip(*install, "--no-deps", "--no-compile", "--target", str(unfinished), *missing, offline=True)
    unfinished.rename(site)
    return site


def check_installed() -> None:
    if missing := [name for name in PREINSTALLED if not _is_installed(name)]:
        raise ReportError(f"This Python lacks {', '.join(missing)}. Name one that has them: make PYTHON=...")
    if missing := [name for name in map(_name, requirements()) if not _is_installed(name)]:
        raise ReportError(f"This Python lacks {', '.join(missing)}. Run `make gpu-wheels`, or check --wheels.")


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def _pip(*arguments: str, offline: bool = False) -> str:
    # Even with --isolated, pip would take further folders of wheels from the machine's own configuration.
    environment = os.environ | ({"PIP_CONFIG_FILE": os.devnull} if offline else {})
    command = [sys.executable, "-m", "pip", *arguments, "--quiet", "--disable-pip-version-check"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        advice = f'\nThe wheels must be for this Python: make gpu-wheels ARGS="--python-version {version}".'
        raise ReportError(f"pip failed.\n{result.stderr.strip()}{advice if offline else ''}")
    return result.stdout


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report.wheels", description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="that of the GPU's machine (default: 3.12)")
    parser.add_argument("--architecture", choices=["x86_64", "aarch64"], default="x86_64")
    parser.add_argument("--wheels", type=Path, default=DEFAULT_FOLDER, help="the folder whose wheels are replaced")
    options = parser.parse_args()
    try:
        fetch(options.wheels, options.python_version, options.architecture)
    except ReportError as error:
        sys.exit(f"gpu-wheels: error: {error}")
    sizes = [wheel.stat().st_size for wheel in options.wheels.glob("*.whl")]
    size = f"{sum(sizes) / 2**20:.1f} MiB"
    print(f"{options.wheels} has {len(sizes)} wheels for Python {options.python_version}, of {size} in all.")


if __name__ == "__main__":
    main()
