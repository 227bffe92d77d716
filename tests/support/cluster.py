"""Real Baton processes on loopback."""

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

BATON = [sys.executable, "-m", "baton"]
_FAULTY_BATON = [sys.executable, "-m", "tests.support.faulty"]
_ROOT = str(Path(__file__).parents[2])
# These are the two replies of gRPC's health check.
SERVING = b"\x08\x01"
NOT_SERVING = b"\x08\x02"


def wait_until(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {seconds} s"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def probes(port):
    """Liveness and readiness, as the kubelet asks for them."""
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        try:
            return [check(b"\n" + bytes([len(name)]) + name, timeout=5) for name in (b"liveness", b"readiness")]
        except grpc.RpcError:
            return None


def flags(settings):
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [
                word for item in (value if isinstance(value, list) else [value]) for word in (f"--{flag}", str(item))
            ]
    return words


def run_baton(*arguments, env=None, **options):
    command, env = [*BATON, *map(str, arguments)], os.environ | (env or {})
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=env, **options)


class Process:
    def __init__(self, arguments, log_path, env=None, command=BATON):
        self._log_path = log_path
        with log_path.open("w") as log:
            self.popen = subprocess.Popen(
                [*command, *map(str, arguments)], stdout=log, stderr=log, env=os.environ | (env or {})
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern, seconds=60):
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

    def ready_nodes(self):
        with contextlib.suppress(httpx.TransportError):
            return {name for name, node in self.nodes().items() if node["state"] == "ready"}
        return set()

    def wait_for_nodes(self, *names, seconds=60):
        wait_until(lambda: self.ready_nodes() >= set(names), seconds, what=f"{names} being ready")

    def wait_until_idle(self, seconds=3):
        def idle():
            return not any(node[key] for node in self.nodes().values() for key in ("running", "waiting", "blocks_held"))

        wait_until(idle, seconds, "every node being idle")

    @contextlib.contextmanager
    def counting(self):
        """Yields a dict that is then filled with how much each node's figures rose."""
        before, rise = self.nodes(), {}
        yield rise
        for name, node in self.nodes().items():
            figures = {key: value for key, value in node.items() if isinstance(value, int)}
            rise[name] = {key: value - before.get(name, {}).get(key, 0) for key, value in figures.items()}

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

    def answer(self, prompt, **body):
        """Each choice's tokens and their logprobs, as `results.chosen` has them."""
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
        url, data, connection = httpx.URL(self.url), json.dumps(body).encode(), socket.socket()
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
    """Yields the launcher and a client."""
    settings = {"port": 0, "kv_cache_size": "64MiB"} | settings
    process = Process(["up", model, *flags(settings)], folder / "up.log", env)
    with contextlib.closing(process):
        keys = settings.get("api_key")
        api = Api(process.wait_for_log(r"serving \S+ at (\S+)")[1], keys and {"authorization": f"Bearer {keys[0]}"})
        with api.http:
            yield process, api
        assert "Traceback" not in process.log, process.log


class Cluster(contextlib.ExitStack):
    """Processes that are started one by one, on one directory."""

    def __init__(self, folder, model, **settings):
        super().__init__()
        self._folder = folder
        self._settings = {"model": model, "directory": (folder / "directory").as_uri()} | settings
        self._started = 0
        self._all = []
        self.processes = {}
        self.node_settings = {}
        self.callback(self._stop_all)

    def start(self, role, name, env=None, prefix=(), faulty=False, **settings):
        node = {"node_id": name, "threads": 1, "kv_cache_size": "16MiB"} | self.node_settings
        arguments = [role, *flags(({"port": 0} if role == "router" else node) | self._settings | settings)]
        if faulty:
            path = os.pathsep.join(filter(None, [_ROOT, os.environ.get("PYTHONPATH")]))
            env = (env or {}) | {"FAULTS": str(self.switch(name, "")), "PYTHONPATH": path}
        self._started += 1
        log_path, command = (
            self._folder / f"{name}.{self._started}.log",
            [*prefix, *(_FAULTY_BATON if faulty else BATON)],
        )
        self.processes[name] = process = Process(arguments, log_path, env, command)
        self._all.append(process)
        return process

    def switch(self, name, fault):
        """The file that turns on one of a faulty node's faults."""
        (self._folder / f"{name}.faults").mkdir(exist_ok=True)
        return self._folder / f"{name}.faults" / fault

    def _stop_all(self):
        for process in self._all:
            process.kill()
        for process in self._all:
            assert "Traceback" not in process.log or "A step failed" in process.log, process.log

    def router(self, name="router", **settings):
        api = Api(self.start("router", name, **settings).wait_for_log(r"Listening on (http://[\d.:]+\d)")[1])
        self.enter_context(api.http)
        return api
