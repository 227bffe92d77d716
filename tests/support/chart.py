"""Runs helm and kubectl."""

import json
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/baton"


class ToolError(AssertionError):
    pass


def run(*command, stdin=None, seconds=600, **options):
    result = subprocess.run(
        [str(word) for word in command], input=stdin, capture_output=True, text=True, timeout=seconds, **options
    )
    if result.returncode:
        raise ToolError(f"{' '.join(map(str, command))}\n{result.stdout}{result.stderr}")
    return result.stdout


def render_text(*files, release="demo", namespace="apps", chart=CHART, **values):
    options = [word for name in files for word in ("--values", ROOT / f"k8s/examples/{name}.yaml")]
    command = ["helm", "template", release, chart, "--namespace", namespace, *options, "--values", "-"]
    return run(*command, stdin=json.dumps(values))


def render(*files, **values):
    """Renders the chart with the named example files and values. Returns the objects by kind and name."""
    manifests = list(filter(None, yaml.safe_load_all(render_text(*files, **values))))
    objects = {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in manifests}
    assert len(objects) == len(manifests), "two objects share a name"
    return objects
