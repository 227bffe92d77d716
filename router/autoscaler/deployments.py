"""Reads and scales the pools' Kubernetes Deployments, and records events on them."""

import contextlib
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from common_engine.support.errors import StartupError, first_line

_TIMEOUT_SECONDS = 10
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_COMPONENT = "baton-planner"


class Deployment(NamedTuple):
    name: str
    uid: str
    replicas: int


class Deployments:
    """The methods raise OSError for a transient failure, and StartupError for a permanent one."""

    def __init__(self, namespace: str | None) -> None:
        try:
            from kubernetes import client, config
        except ImportError:
            raise StartupError("The planner needs an extra. Install it: pip install '.[kubernetes]'.") from None
        try:
            if _OWN_NAMESPACE.exists():
                config.load_incluster_config()
                self._namespace = namespace or _OWN_NAMESPACE.read_text().strip()
            else:
                config.load_kube_config()
                _, current = config.list_kube_config_contexts()
                self._namespace = namespace or current["context"].get("namespace", "default")
        except config.ConfigException as error:
            raise StartupError(f"Cannot find a cluster ({first_line(error)}). Set KUBECONFIG.") from None
        self._apps = client.AppsV1Api()
        self._core = client.CoreV1Api()

    def read(self, name: str) -> Deployment:
        with self._translate_errors(f"read the scale of {name}"):
            scale: Any = self._apps.read_namespaced_deployment_scale(
                name, self._namespace, _request_timeout=_TIMEOUT_SECONDS
            )
        return Deployment(name, scale.metadata.uid, scale.spec.replicas or 0)

    def scale(self, deployment: Deployment, replicas: int) -> None:
        with self._translate_errors(f"scale {deployment.name}"):
            self._apps.patch_namespaced_deployment_scale(
                deployment.name,
                self._namespace,
                {"spec": {"replicas": replicas}},
                field_manager=_COMPONENT,
                _request_timeout=_TIMEOUT_SECONDS,
            )

    def record(self, deployment: Deployment, reason: str, message: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        about = {"apiVersion": "apps/v1", "kind": "Deployment", "namespace": self._namespace}
        event: Any = {
            "metadata": {"generateName": f"{deployment.name}."},
            "involvedObject": about | {"name": deployment.name, "uid": deployment.uid},
            "type": "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": _COMPONENT},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with self._translate_errors("record an event"):
            self._core.create_namespaced_event(self._namespace, event, _request_timeout=_TIMEOUT_SECONDS)

    @contextlib.contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        try:
            yield
        except ApiException as error:
            cause = str(error.reason)
            with contextlib.suppress(ValueError, TypeError, KeyError):
                cause = json.loads(error.body or "")["message"]
            kind = StartupError if error.status in (401, 403, 404) else OSError
            raise kind(f"Cannot {action} in {self._namespace}: {cause}.") from None
        except HTTPError as error:
            raise OSError(f"Cannot {action}: {first_line(error)}.") from None
