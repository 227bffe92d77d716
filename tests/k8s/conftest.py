"""docs/kubernetes.md lists the variables that these tests take."""

import contextlib
import os
import secrets
from pathlib import Path
from string import Template

import pytest

from common_engine.config import DEFAULT_MODEL
from tests.support.chart import run
from tests.support.kube import Namespace, Release, image_values

HUB_CACHE = os.environ.get("NODE_HF_HOME")


@pytest.fixture(scope="session")
def namespace():
    assert os.environ.get("KUBECONFIG"), "run make test-k8s"
    namespace = Namespace(f"baton-test-{secrets.token_hex(3)}")
    with contextlib.ExitStack() as cleanup:
        # The volume goes last, once no pod uses it.
        cleanup.callback(run, "kubectl", "delete", "persistentvolume", namespace.name, "--ignore-not-found")
        namespace.kubectl("create", "namespace", namespace.name)
        cleanup.callback(run, "kubectl", "delete", "namespace", namespace.name)
        namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted")
        image = os.environ.get("PROMETHEUS_IMAGE", "prom/prometheus:v2.53.0")
        manifests = Template((Path(__file__).parent / "prometheus.yaml").read_text())
        namespace.kubectl(
            "apply", "--filename", "-", stdin=manifests.safe_substitute(NAMESPACE=namespace.name, IMAGE=image)
        )
        yield namespace


@pytest.fixture(scope="session")
def hub_cache(namespace):
    """A volume with a Hugging Face cache that holds the model, for a cluster that cannot reach the hub."""
    if not HUB_CACHE:
        return {}
    shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    size = {"storage": "1Gi"}
    specs = {
        "PersistentVolume": {"capacity": size, "hostPath": {"path": HUB_CACHE}},
        "PersistentVolumeClaim": {"resources": {"requests": size}, "volumeName": namespace.name},
    }
    for kind, spec in specs.items():
        namespace.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": namespace.name}, "spec": shared | spec})
    return {"persistentVolumeClaim": {"claimName": namespace.name}}


@pytest.fixture(scope="session")
def common_values():
    small = {"resources": {"requests": {"cpu": "50m", "memory": "768Mi"}, "limits": {"memory": "1536Mi"}}}
    redis = {"image": image_values(os.environ["REDIS_IMAGE"])} if "REDIS_IMAGE" in os.environ else {}
    return {
        "image": image_values(os.environ["IMAGE"]),
        "redis": redis,
        "flags": {"kv-cache-size": "64MiB"},
        "prefill": small,
        "decode": small,
    }


@pytest.fixture(scope="session")
def release(namespace, hub_cache, common_values):
    """The main Helm release. Its SLO is loose, because the pods may share very few cores."""
    values = common_values | {"slo": {"ttftMs": 120_000, "tpotMs": 10_000}}
    if hub_cache:
        repository = f"hub/models--{DEFAULT_MODEL.replace('/', '--')}"
        commit = (Path(os.environ["HF_HOME"]) / repository / "refs/main").read_text().strip()
        values["model"] = {"folder": {"volume": hub_cache, "path": f"{repository}/snapshots/{commit}"}}
    release = Release(namespace, "main", values)
    with release.api.http:
        release.install()
        yield release
    release.uninstall()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and "namespace" in getattr(item, "funcargs", {}):
        with contextlib.suppress(AssertionError):
            report.sections.append(("The cluster", item.funcargs["namespace"].trouble()))
    return report
