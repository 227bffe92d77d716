"""The init container of a group's first pod. It creates a StatefulSet for the group's other hosts.

The pod owns that StatefulSet, so Kubernetes removes it with the pod. Whatever scales, evicts or replaces the first pods
then does the same to whole groups, with no operator.
"""

import json
import logging
import os
import time
from typing import Any

from baton.launcher.processes import one_line_errors
from common_engine.config import LogSettings
from common_engine.support.errors import StartupError
from common_engine.support.logs import configure_logging
from router.autoscaler.kubernetes_api import TIMEOUT_SECONDS, KubernetesApi

log = logging.getLogger("baton.pods")

# The chart writes this wherever the manifest needs the first pod's name.
_POD_NAME = "$(LEADER_POD)"
_RETRY_SECONDS = 1.0
_MAX_ATTEMPTS = 300


def manifest_for(template: str, pod_name: str, pod_uid: str) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads(template.replace(_POD_NAME, pod_name))
    manifest["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": pod_name, "uid": pod_uid}]
    return manifest


def create(api: KubernetesApi, manifest: dict[str, Any]) -> None:
    """Waits until the StatefulSet of an earlier pod of the same name is gone."""
    name = manifest["metadata"]["name"]
    (owner,) = manifest["metadata"]["ownerReferences"]
    for _ in range(_MAX_ATTEMPTS):
        try:
            if _create_unless_present(api, manifest) == [owner["uid"]]:
                log.info(f"The StatefulSet {name} runs this group's other hosts.")
                return
            cause = f"The StatefulSet {name} does not belong to this pod."
        except OSError as error:
            cause = str(error)
        log.info(f"{cause} Trying again.")
        time.sleep(_RETRY_SECONDS)
    raise StartupError(cause)


def _create_unless_present(api: KubernetesApi, manifest: dict[str, Any]) -> list[str]:
    """Returns the ids of the StatefulSet's owners."""
    name = manifest["metadata"]["name"]
    try:
        with api.errors(f"create the StatefulSet {name}"):
            found = [api.apps.create_namespaced_stateful_set(api.namespace, manifest, _request_timeout=TIMEOUT_SECONDS)]
    except FileExistsError:
        # It may be gone again by now, and then a read would fail where a list is just empty.
        with api.errors(f"find the StatefulSet {name}"):
            found = api.apps.list_namespaced_stateful_set(
                api.namespace, field_selector=f"metadata.name={name}", _request_timeout=TIMEOUT_SECONDS
            ).items
    return [owner.uid for each in found for owner in each.metadata.owner_references or ()]


if __name__ == "__main__":
    configure_logging("pods", LogSettings())
    with one_line_errors():
        create(KubernetesApi(), manifest_for(os.environ["FOLLOWERS"], os.environ["POD_NAME"], os.environ["POD_UID"]))
