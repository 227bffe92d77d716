"""Renders the chart into the plain manifests of k8s/base, one file for each resource."""

import re
import subprocess
from pathlib import Path

import yaml

FOLDER = Path("k8s/base")
_RENDER = ["helm", "template", "baton", "helm/baton", "--namespace", "baton", "--skip-tests"]
_HELM_LABELS = re.compile(r"^ *(helm\.sh/chart|app\.kubernetes\.io/managed-by): .*\n", re.MULTILINE)


def files() -> dict[Path, str]:
    command = [*_RENDER, "--values", "k8s/examples/existing-secrets.yaml"]
    rendered = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    manifests = {}
    for document in re.split(r"^---\n", _HELM_LABELS.sub("", rendered), flags=re.MULTILINE):
        if manifest := yaml.safe_load(document):
            name = f"{manifest['metadata']['name']}.{manifest['kind'].lower()}.yaml"
            manifests[FOLDER / name] = re.sub(r"^# Source: .*\n+", "", document).rstrip() + "\n"
    resources = {"resources": sorted(path.name for path in manifests)}
    header = "# `make chart` renders this folder from helm/baton. Put your changes in ../kustomization.yaml.\n"
    return manifests | {FOLDER / "kustomization.yaml": header + yaml.safe_dump(resources)}
