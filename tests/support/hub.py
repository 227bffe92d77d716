"""A Hugging Face hub on loopback, with one open model and one gated. Its branch can move, and it can return 429."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "c0de"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        match = re.match(r"/(?:api/models/)?(\w+/\w+)(?:/(revision|tree|resolve)/(\w+))?/?([^?]*)", self.path)
        repository, route, revision, name = match.groups() if match else (None,) * 4
        commit = hub.branches.get(revision or "main", revision)
        retry_after = hub.take_rate_limit(f"{self.command} {self.path}")
        if retry_after:
            self._send(429, headers={"Retry-After": retry_after})
        elif route in hub.failing_routes:
            self._send(403)
        elif repository not in ("open/tiny", "gated/tiny"):
            self._send(401, headers={"X-Error-Code": "RepoNotFound"})
        elif commit not in hub.commits:
            self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif route == "resolve" and repository == "gated/tiny":
            self._send(401, headers={"X-Error-Code": "GatedRepo"})
        else:
            self._serve(repository, route, commit, name)

    do_HEAD = do_GET

    def _serve(self, repository, route, commit, name):
        folder = self.server.commits[commit]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        files["pytorch_model.bin"] = b"old"
        if route == "tree":
            tree = [{"type": "file", "path": n, "size": len(d), "oid": _etag(d)} for n, d in files.items()]
            for entry in (entry for entry in tree if entry["path"].endswith(".safetensors")):
                digest = hashlib.sha256(files[entry["path"]]).hexdigest()
                entry["lfs"] = {"oid": digest, "size": entry["size"], "pointerSize": 130}
            self._send(200, json.dumps(tree).encode())
        elif route != "resolve":
            info = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self._send(200, json.dumps(info).encode())
        elif name not in files:
            self._send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            self.server.fetched.add(name)
            # The hub keeps weights in LFS, which names a file by its SHA-256.
            etag = hashlib.sha256(files[name]).hexdigest() if name.endswith(".safetensors") else _etag(files[name])
            self._send(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    def _send(self, status, body=b"", headers=None):
        self.server.requests += 1
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class _Hub(ThreadingHTTPServer):
    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {COMMIT: folder}
        self.branches = {"main": COMMIT, "v1": COMMIT}
        self.fetched = set()
        self.requests = 0
        self.history = []  # Each entry is a request's time, and its method and path.
        self.failing_routes = set()  # A route in here, "tree" or "resolve", returns 403, as a proxy may.
        self._rate_limits = {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(home), "HF_HUB_CACHE": str(home)}

    def push(self, folder):
        """Moves main to a new commit with the folder's files, and returns that commit. v1 stays where it is."""
        commit = _etag(b"%d" % len(self.commits))
        self.commits[commit] = folder
        self.branches["main"] = commit
        return commit

    def rate_limit(self, pattern="", retry_after="1"):
        """Returns 429 to the next request whose method and path, as in `GET /api/...`, match the pattern."""
        self._rate_limits[pattern] = retry_after

    def take_rate_limit(self, request):
        self.history.append((time.monotonic(), request))
        for pattern in list(self._rate_limits):
            if re.search(pattern, request):
                return self._rate_limits.pop(pattern, None)
        return None


def _etag(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@contextlib.contextmanager
def serve_hub(folder, home):
    """Runs the hub for the files in `folder`. The server's `env` points a process at it."""
    with _Hub(folder, home) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
