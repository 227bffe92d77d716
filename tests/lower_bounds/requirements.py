"""Prints a requirements file that pins each direct dependency to the lower bound that pyproject.toml declares."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
# NIXL is left out because it is large, and the other tests already run the version that is its lower bound.
EXTRAS = ("audio", "kubernetes", "otel", "plot", "vision")


def lower_bounds():
    """Returns the declared version of each dependency, by name."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = list(project["dependencies"])
    for extra in EXTRAS:
        requirements += project["optional-dependencies"][extra]
    bounds = {}
    for requirement in requirements:
        match = re.match(r"([\w.-]+)>=([\w.]+)", requirement)
        assert match, f"{requirement} declares no lower bound"
        bounds[match[1]] = match[2]
    return bounds


if __name__ == "__main__":
    for name, version in lower_bounds().items():
        print(f"{name}=={version}")
