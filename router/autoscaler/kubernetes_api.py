"""A connection to the Kubernetes API, from a pod or through a kubeconfig."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common_engine.support.errors import StartupError, first_line

TIMEOUT_SECONDS = 10
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class KubernetesApi:
    def __init__(self, namespace: str | None = None) -> None:
        """`namespace` defaults to the pod's, or to that of the kubeconfig's context."""
        try:
            from kubernetes import client, config
        except ImportError:
            raise StartupError("The planner needs an extra. Install it: pip install '.[kubernetes]'.") from None
        try:
            if _OWN_NAMESPACE.exists():
                config.load_incluster_config()
                self.namespace = namespace or _OWN_NAMESPACE.read_text().strip()
            else:
                config.load_kube_config()
                _, current = config.list_kube_config_contexts()
                self.namespace = namespace or current["context"].get("namespace", "default")
        except config.ConfigException as error:
            raise StartupError(f"Cannot find a cluster ({first_line(error)}). Set KUBECONFIG.") from None
        self.apps: Any = client.AppsV1Api()
        self.core: Any = client.CoreV1Api()

    @contextlib.contextmanager
    def errors(self, action: str) -> Iterator[None]:
        """Raises StartupError for a permanent failure, and otherwise an OSError, such as FileExistsError."""
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        try:
            yield
        except ApiException as error:
            cause = str(error.reason)
            with contextlib.suppress(ValueError, TypeError, KeyError):
                cause = json.loads(error.body or "")["message"]
            kind: type[Exception] = FileExistsError if error.status == 409 else OSError
            if error.status in (401, 403, 404, 422):
                kind = StartupError
            raise kind(f"Cannot {action} in {self.namespace}: {cause}.") from None
        except HTTPError as error:
            raise OSError(f"Cannot {action}: {first_line(error)}.") from None
