"""The command line. It imports only the standard library until the missing packages have been installed."""

import argparse
import os
import re
import sys
import time
from pathlib import Path

from benchmarks.gpu_report import PARTS, ROOT, ReportError, wheels
from benchmarks.gpu_report.privacy import SECRET_VARIABLE


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_report", description="Tests and measures Baton on a GPU. Each call resumes."
    )
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a rehearsal in Triton's interpreter")
    add("--output", type=Path, help="the report's folder (default: build/gpu-report, or build/gpu-rehearsal)")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="the parts to run (default: all)")
    add("--match", type=_pattern, default="", help="run only the items in whose names this regular expression occurs")
    add("--rerun", choices=["failed", "all"], help="forget these results of the chosen items first")
    add("--time-limit", type=_count, default=540, help="the seconds after which the call ends, or 0 (default: 540)")
    add("--jobs", type=_count, default=0, help="the tests or sweeps that run at once (default: by cores and memory)")
    add("--wheels", type=Path, default=wheels.DEFAULT_FOLDER, help="the folder that `make gpu-wheels` filled")
    add("--commit", help="the commit to name in the report, for a copy of the source that has no .git")
    add("--cold-starts", action="store_true", help="start each item in a new interpreter, and not as a fork")
    options = parser.parse_args(arguments)
    default_output = ROOT / "build" / ("gpu-report" if options.device == "cuda" else "gpu-rehearsal")
    options.output = (options.output or default_output).resolve()
    options.wheels = options.wheels.resolve()
    return options


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"this is no regular expression ({error})") from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("this must be a whole number, 0 or more")
    return int(text)


def _prepare_environment(device: str, import_folders: list[Path]) -> None:
    """Every item inherits this environment. It has no secrets to leak, and no settings that would change Baton."""
    for name in list(os.environ):
        if name.startswith("BATON_") or SECRET_VARIABLE.search(name):
            del os.environ[name]
    folders = list(map(str, import_folders))
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    os.environ |= {"TEST_DEVICE": device, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "NO_COLOR": "1"}
    # Many items run at once, and each would otherwise keep a thread spinning on every core.
    os.environ |= {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
    # A library may ask on import whether there is a GPU. Asking CUDA itself would leave it unusable in a fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if device == "cpu":
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    os.chdir(ROOT)


def main() -> int:
    start_time = time.monotonic()
    options = parse_options()
    import_folders = [ROOT]
    if options.wheels != wheels.DEFAULT_FOLDER or options.wheels.exists():
        import_folders.append(wheels.install_missing(options.wheels))
    _prepare_environment(options.device, import_folders)
    wheels.check_installed()
    from benchmarks.gpu_report.call import run_call

    return run_call(options, start_time)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ReportError as error:
        sys.exit(f"gpu-report: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
