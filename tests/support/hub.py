"""A Hugging Face hub on loopback, with one open model and one gated."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "c0de"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()} | {"pytorch_model.bin": b"old"}
        match = re.match(r"/(?:api/models/)?(\w+/\w+)(?:/(revision|tree|resolve)/(\w+))?/?([^?]*)", self.path)
        repository, route, revision, name = match.groups() if match else (None,) * 4
        if repository not in ("open/tiny", "gated/tiny"):
            self._send(401, headers={"X-Error-Code": "RepoNotFound"})
        elif revision not in (None, "main", "v1", COMMIT):
            self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif route == "tree":
            tree = [{"type": "file", "path": n, "size": len(d), "oid": _etag(d)} for n, d in files.items()]
            self._send(200, json.dumps(tree).encode())
        elif route != "resolve":
            info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self._send(200, json.dumps(info).encode())
        elif repository == "gated/tiny":
            self._send(401, headers={"X-Error-Code": "GatedRepo"})
        else:
            self.server.fetched.add(name)
            self._send(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{_etag(files[name])}"'})

    do_HEAD = do_GET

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


def _etag(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@contextlib.contextmanager
def serve_hub(folder, home):
    """`.env` points a process at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.fetched, server.requests = folder, set(), 0
        endpoint = f"http://127.0.0.1:{server.server_port}"
        server.env = {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0", "HF_HOME": str(home), "HF_HUB_CACHE": str(home)}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
