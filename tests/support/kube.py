"""A namespace on a real cluster, and Helm releases in it."""

import contextlib
import json
import os

import httpx

from tests.support.chart import CHART, ToolError, run
from tests.support.cluster import Api, wait_until

INGRESS_URL = os.environ.get("INGRESS_URL", "http://127.0.0.1:80")
SECONDS = 400


def eventually(condition, what):
    """Checks only once a second, because asking the cluster takes CPU time from its pods."""
    return wait_until(condition, SECONDS, what, interval=1)


def image_values(image):
    repository, _, tag = image.rpartition(":")
    return {"repository": repository, "tag": tag}


class Namespace:
    def __init__(self, name):
        self.name = name

    def kubectl(self, *words, stdin=None):
        return run("kubectl", "--namespace", self.name, *words, stdin=stdin)

    def helm(self, *words, stdin=None):
        return run("helm", "--namespace", self.name, *words, stdin=stdin)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output", "json"))

    def apply(self, *manifests):
        self.kubectl("apply", "--filename", "-", stdin="\n---\n".join(map(json.dumps, manifests)))

    def ask(self, service, path, **query):
        """Sends a GET to a Service through the API server, because the tests may have no route to it."""
        url = httpx.URL(f"/api/v1/namespaces/{self.name}/services/{service}:http/proxy{path}", params=query)
        return self.kubectl("get", "--raw", url)

    def trouble(self):
        """Returns the pods, warnings and last log lines, to show after a failure."""
        logs = ("logs", "--selector", "app.kubernetes.io/name=baton", "--prefix", "--tail", 12, "--ignore-errors")
        events = ("get", "events", "--field-selector", "type=Warning")
        return "\n".join(self.kubectl(*words) for words in (("get", "pods"), events, logs))


class Release:
    def __init__(self, namespace, name, values, key=None):
        self.namespace = namespace
        self.name = name
        self.fullname = f"{name}-baton"
        self.host = f"{name}.{namespace.name}.test"
        self.api = Api(INGRESS_URL, {"host": self.host} | ({"authorization": f"Bearer {key}"} if key else {}))
        self.values = values | {"ingress": {"enabled": True, "host": self.host}, "allowUnauthenticated": not key}

    def install(self):
        self.notes = self._helm("install")
        eventually(self.api.healthy, "the ingress leading to a healthy router")

    def uninstall(self):
        """Waits for the pods to go, as deleting their namespace would wait out half their grace period."""
        self.namespace.helm("uninstall", self.name, "--ignore-not-found", "--wait", "--cascade", "foreground")

    def upgrade(self, wait=True):
        self._helm("upgrade", wait)

    def _helm(self, verb, wait=True):
        waiting = ("--wait", "--timeout", f"{SECONDS}s") if wait else ()
        return self.namespace.helm(verb, self.name, CHART, "--values", "-", *waiting, stdin=json.dumps(self.values))

    def pods(self, component):
        """Returns a component's pods by name, including those that are terminating."""
        selector = f"app.kubernetes.io/instance={self.name},app.kubernetes.io/component={component}"
        return {pod["metadata"]["name"]: pod for pod in self.namespace.get("pods", "--selector", selector)["items"]}

    def replicas(self, component):
        return self.namespace.get(f"deployment/{self.fullname}-{component}")["spec"]["replicas"]

    def scale(self, component, count):
        self.namespace.kubectl("scale", f"deployment/{self.fullname}-{component}", f"--replicas={count}")

    def delete_pods(self, component, *options):
        self.namespace.kubectl("delete", "pod", *self.pods(component), *options)

    def crash(self, component):
        """Even a forced deletion lets a pod drain, so its process is killed first."""
        for pod in self.pods(component):
            path = self.namespace.kubectl("exec", pod, "--", "sh", "-c", "grep -lx baton /proc/[0-9]*/comm")
            pid = path.split("/")[2]
            # The container ends while this command runs, which kubectl may report as an error.
            with contextlib.suppress(ToolError):
                self.namespace.kubectl("exec", pod, "--", "sh", "-c", f"kill -9 {pid}")
        self.delete_pods(component, "--force", "--grace-period=0")

    def nodes(self, role):
        nodes = json.loads(self.namespace.ask(self.fullname, "/cluster"))["nodes"]
        return {node["id"]: node for node in nodes if node["role"] == role and node["state"] == "ready"}

    def wait_for(self, role, count):
        """Waits until the router uses exactly `count` nodes of a pool, and the pool has no other pod."""

        def settled():
            pods = self.pods(role)
            return len(pods) == count and self.nodes(role).keys() == pods.keys()

        eventually(settled, f"{count} {role} pods serving")

    def secret(self, key):
        return self.namespace.get(f"secret/{self.fullname}")["data"][key]

    def serving_pods(self):
        return [pod for component in ("router", "prefill", "decode") for pod in self.pods(component)]

    def wait_for_secret(self, name, value):
        for pod in self.serving_pods():
            # Any change to a pod makes the kubelet refresh its secrets at once.
            self.namespace.kubectl("annotate", "pod", pod, f"{name}=changed")
            read = ("exec", pod, "--", "cat", f"/etc/baton/secrets/{name}")
            eventually(lambda read=read: self.namespace.kubectl(*read) == value, f"the new {name} in {pod}")
