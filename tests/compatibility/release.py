"""Unpacks the previous release from git history, so that its processes can run beside those of the working tree."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# This is release 0.1.0.
PREVIOUS_RELEASE = "e18902dd4d4ef0e25600f7149c5b96dbdf3878ee"

ROOT = Path(__file__).parents[2]
_SITECUSTOMIZE = """
import sys

# An editable install's import hook comes before PYTHONPATH, and would load the working tree instead.
sys.meta_path[:] = [finder for finder in sys.meta_path if "ScikitBuild" not in type(finder).__name__]
"""


def is_in_history():
    """A shallow clone or a source archive lacks the release's commit."""
    return _git("cat-file", "-e", PREVIOUS_RELEASE, check=False).returncode == 0


def install():
    """Returns a folder with the release's packages and its compiled kernels. It is kept for later runs."""
    folder = ROOT / "build" / "releases" / PREVIOUS_RELEASE
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        source = Path(scratch, "source")
        packages = Path(scratch, "packages")
        source.mkdir()
        subprocess.run(["tar", "-x", "-C", source], input=_git("archive", PREVIOUS_RELEASE).stdout, check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", packages, source], check=True)
        (packages / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        subprocess.run([sys.executable, "-m", "compileall", "-q", packages], check=True)
        try:
            packages.rename(folder)
        except OSError:
            # Another test process may have finished the same install first.
            if not folder.exists():
                raise
    return folder


def environment(folder):
    """Returns the variables under which Python imports Baton from that folder, and the tests from the working tree."""
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "PYTHONSAFEPATH": "1"}


def _git(*arguments, check=True):
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, check=check)


if __name__ == "__main__" and is_in_history():
    install()
