"""Starts real Baton processes on loopback, and talks to their routers."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import grpc
import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support import fork_server

BATON = [sys.executable, "-m", "baton"]
_FAULTY_BATON = [sys.executable, "-m", "tests.support.faulty"]
_ROOT = str(Path(__file__).parents[2])
# These are the two replies of gRPC's health check.
SERVING = b"\x08\x01"
NOT_SERVING = b"\x08\x02"
# This only bounds a hang. Beside other tests, a start in Triton's interpreter can take over a minute.
_START_SECONDS = 180


def wait_until(condition, seconds=60, what="the condition", interval=0.02):
    """Returns the first true value that `condition` gives."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {seconds} s"
        time.sleep(interval)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def probes(port):
    """Asks for a node's liveness and readiness, as the kubelet does. Returns None if the node does not reply."""
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        try:
            return [check(b"\n" + bytes([len(name)]) + name, timeout=5) for name in (b"liveness", b"readiness")]
        except grpc.RpcError:
            return None


def flags(settings):
    """Turns settings into command-line words. A list repeats its flag, so an empty list leaves the flag out."""
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            for item in value if isinstance(value, list) else [value]:
                words += [f"--{flag}", str(item)]
    return words


def run_baton(*arguments, env=None, **options):
    command = [*BATON, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment, **options)


class Process:
    """A `baton` command that runs in the background, with its output in a log file."""

    def __init__(self, arguments, log_path, env=None, command=BATON, *, may_fork=False):
        self._log_path = log_path
        arguments = [str(argument) for argument in arguments]
        environment = os.environ | (env or {})
        with log_path.open("w") as log:
            if may_fork and fork_server.can_fork(environment):
                with_torch = arguments[0] != "router"
                self.popen = fork_server.fork(
                    command[-1], arguments, environment=environment, log_path=log_path, with_torch=with_torch
                )
            else:
                self.popen = subprocess.Popen([*command, *arguments], stdout=log, stderr=log, env=environment)
        self.pid = self.popen.pid

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern, seconds=_START_SECONDS):
        def found():
            match = re.search(pattern, self.log)
            assert match or self.popen.poll() is None, self.log
            return match

        return wait_until(found, seconds, what=f"a log line like {pattern!r}")

    def signal(self, signum):
        self.popen.send_signal(signum)

    def wait(self, seconds=30):
        return self.popen.wait(seconds)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def close(self):
        """Interrupts the process, and then kills whatever is left of it and its descendants."""
        children = []
        with contextlib.suppress(psutil.NoSuchProcess):
            children = psutil.Process(self.pid).children(recursive=True) if self.popen.poll() is None else []
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(10)
        self.kill()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


class Api:
    """A client of one router."""

    def __init__(self, url, headers=None):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False, headers=headers)

    def healthy(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").is_success

    def nodes(self):
        return {node["id"]: node for node in self.http.get("/cluster").json()["nodes"]}

    def metric(self, name, **labels):
        """Returns the sum of a metric's series that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def ready_nodes(self):
        with contextlib.suppress(httpx.TransportError):
            return {name for name, node in self.nodes().items() if node["state"] == "ready"}
        return set()

    def wait_for_nodes(self, *names, seconds=_START_SECONDS):
        wait_until(lambda: self.ready_nodes() >= set(names), seconds, what=f"{names} being ready")

    def wait_until_idle(self, seconds=3):
        def idle():
            return not any(node[key] for node in self.nodes().values() for key in ("running", "waiting", "blocks_held"))

        wait_until(idle, seconds, "every node being idle")

    @contextlib.contextmanager
    def counting(self):
        """Yields a dict that, once the block ends, says how much each node's counters rose during it."""
        before = self.nodes()
        rise = {}
        yield rise
        for name, node in self.nodes().items():
            counters = {key: value for key, value in node.items() if isinstance(value, int)}
            rise[name] = {key: value - before.get(name, {}).get(key, 0) for key, value in counters.items()}

    def post(self, path="/v1/completions", *, placement=None, headers=None, **body):
        return self.http.post(path, json=body, headers=_headers(placement, headers))

    def complete(self, prompt, **body):
        response = self.post(prompt=prompt, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, messages, **body):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        response = self.post("/v1/chat/completions", messages=messages, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def generate(self, prompt, **body):
        """Returns each choice's output tokens and their logprobs, in the form of `results.chosen`."""
        choices = self.complete(prompt, logprobs=0, return_token_ids=True, **body)["choices"]
        return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]

    @contextlib.contextmanager
    def stream(self, path="/v1/completions", *, placement=None, headers=None, **body):
        """Yields the response, with its parsed data lines in `.events`."""
        body["stream"] = True
        with self.http.stream("POST", path, json=body, headers=_headers(placement, headers)) as response:
            assert response.status_code == 200, response.read()
            response.events = _events(response)
            yield response

    def events(self, path="/v1/completions", **body):
        with self.stream(path, **body) as response:
            return list(response.events)

    def open_raw(self, path="/v1/completions", *, placement=None, receive_buffer=None, **body):
        """Sends a request on a bare socket, and reads nothing."""
        url = httpx.URL(self.url)
        data = json.dumps(body).encode()
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect((url.host, url.port))
        headers = dict(self.http.headers) | _headers(placement, {"host": url.host, "content-length": len(data)})
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + data)
        return connection


def _headers(placement, headers):
    return (headers or {}) | ({"x-baton-placement": placement} if placement else {})


def _events(response):
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: "):
                yield "[DONE]" if line == b"data: [DONE]" else json.loads(line[6:])


@contextlib.contextmanager
def baton_up(folder, model, env=None, **settings):
    """Runs `baton up`, and yields the launcher's process and a client. Every process starts in a new interpreter."""
    settings = {"port": 0, "kv_cache_size": "64MiB"} | settings
    process = Process(
        ["up", *(model if isinstance(model, list) else [model]), *flags(settings)], folder / "up.log", env
    )
    with contextlib.closing(process):
        keys = settings.get("api_key")
        headers = {"authorization": f"Bearer {keys[0]}"} if keys else None
        api = Api(process.wait_for_log(r"serving .+ at (http\S+)")[1], headers)
        with api.http:
            yield process, api
        assert "Traceback" not in process.log, process.log


def has_loaded(process, library):
    try:
        return any(library in region.path for region in process.memory_maps())
    except psutil.NoSuchProcess:  # A router's helper process exits once it is idle, and is then a zombie for a while.
        return False


def router_processes(launcher, api):
    """Returns the launcher's children that listen on the API's port."""
    port = httpx.URL(api.url).port
    children = psutil.Process(launcher.pid).children()
    return [child for child in children if any(each.laddr.port == port for each in child.net_connections())]


def final_exceptions(log):
    """Returns the line that ends each traceback in a log, which names the exception."""
    return re.findall(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)*(.*)", log)


class Cluster(contextlib.ExitStack):
    """Routers and nodes that a test starts one by one, and that find each other through one directory.

    On exit it kills them all, and fails the test if a log has a traceback that the test did not expect.
    """

    def __init__(self, folder, model, **settings):
        super().__init__()
        self._folder = folder
        self._settings = {"model": model, "directory": (folder / "directory").as_uri()} | settings
        self._all_processes = []
        self.processes = {}  # The latest process of each name.
        self.node_settings = {}
        self.expected_exceptions = set()  # Lines like those of `final_exceptions`.
        self.callback(self._stop_all)

    def start(self, role, name, /, env=None, prefix=(), faulty=False, cold=False, **settings):
        """Starts a process without waiting for it.

        `prefix` is a command that wraps it, and `faulty` adds the faults of tests/support/faulty.py. A test of the
        start itself, or of a process's memory, passes `cold` to get a new interpreter instead of a fork.
        """
        if role == "router":
            defaults = {"port": 0}
        else:
            defaults = {"node_id": name, "threads": 1, "kv_cache_size": "16MiB"} | self.node_settings
        settings = defaults | self._settings | settings
        if faulty:
            path = os.pathsep.join(filter(None, [_ROOT, os.environ.get("PYTHONPATH")]))
            env = (env or {}) | {"FAULTS": str(self.switch(name, "")), "PYTHONPATH": path}
        # A node with worker processes hides torch from itself, which it can do only before torch is imported.
        has_workers = any(settings.get(f"{kind}_parallel_size", 1) > 1 for kind in ("tensor", "pipeline", "data"))
        process = Process(
            [role, *flags(settings)],
            self._folder / f"{name}.{len(self._all_processes) + 1}.log",
            env,
            command=[*prefix, *(_FAULTY_BATON if faulty else BATON)],
            may_fork=not (cold or prefix or has_workers),
        )
        self.processes[name] = process
        self._all_processes.append(process)
        return process

    def router(self, name="router", **settings):
        """Starts a router, waits until it listens, and returns a client."""
        api = Api(self.start("router", name, **settings).wait_for_log(r"Listening on (http://[\d.:]+\d)")[1])
        self.enter_context(api.http)
        return api

    def switch(self, name, fault):
        """Returns the file whose existence turns on one of a faulty node's faults."""
        (self._folder / f"{name}.faults").mkdir(exist_ok=True)
        return self._folder / f"{name}.faults" / fault

    def _stop_all(self):
        for process in self._all_processes:
            process.kill()
        for process in self._all_processes:
            log = process.log
            num_expected = sum(line in self.expected_exceptions for line in final_exceptions(log))
            assert log.count("Traceback") == num_expected, log
