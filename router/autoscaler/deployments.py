"""Reads and scales the pools' Deployments or StatefulSets, and records events on them."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from router.autoscaler.kubernetes_api import TIMEOUT_SECONDS, KubernetesApi

_METHOD_WORDS = {"Deployment": "deployment", "StatefulSet": "stateful_set"}
_COMPONENT = "baton-planner"


class Deployment(NamedTuple):
    name: str
    uid: str
    replicas: int


class Deployments:
    """The methods raise OSError for a transient failure, and StartupError for a permanent one."""

    def __init__(self, namespace: str | None) -> None:
        self._api = KubernetesApi(namespace)

    def read(self, name: str) -> Deployment:
        kind, bare_name = _parse_name(name)
        read_scale = getattr(self._api.apps, f"read_namespaced_{_METHOD_WORDS[kind]}_scale")
        with self._api.errors(f"read the scale of {name}"):
            scale = read_scale(bare_name, self._api.namespace, _request_timeout=TIMEOUT_SECONDS)
        return Deployment(name, scale.metadata.uid, scale.spec.replicas or 0)

    def scale(self, deployment: Deployment, replicas: int) -> None:
        kind, bare_name = _parse_name(deployment.name)
        patch_scale = getattr(self._api.apps, f"patch_namespaced_{_METHOD_WORDS[kind]}_scale")
        patch = {"spec": {"replicas": replicas}}
        with self._api.errors(f"scale {deployment.name}"):
            patch_scale(
                bare_name, self._api.namespace, patch, field_manager=_COMPONENT, _request_timeout=TIMEOUT_SECONDS
            )

    def record(self, deployment: Deployment, reason: str, message: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        kind, bare_name = _parse_name(deployment.name)
        about = {"apiVersion": "apps/v1", "kind": kind, "namespace": self._api.namespace}
        event: Any = {
            "metadata": {"generateName": f"{bare_name}."},
            "involvedObject": about | {"name": bare_name, "uid": deployment.uid},
            "type": "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": _COMPONENT},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with self._api.errors("record an event"):
            self._api.core.create_namespaced_event(self._api.namespace, event, _request_timeout=TIMEOUT_SECONDS)


def _parse_name(name: str) -> tuple[str, str]:
    """Returns the kind and the bare name. As in kubectl, a StatefulSet is written statefulset/NAME."""
    bare_name = name.removeprefix("statefulset/")
    return "Deployment" if bare_name == name else "StatefulSet", bare_name
