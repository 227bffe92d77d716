"""A web server on loopback that has one image, and that redirects on request."""

import contextlib
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        path, _, target = self.path.partition("?")
        if path in ("/redirect", "/loop"):
            self.send_response(302)
            self.send_header("location", urllib.parse.unquote(target) or path)
        else:
            self.send_response(200 if path == "/image" else 404)
        self.end_headers()
        if path == "/image":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(self.server.image)

    def log_message(self, *arguments):
        pass


class _ImageServer(ThreadingHTTPServer):
    def __init__(self, image):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.image = image
        self.paths = []
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/image"

    def redirect_to(self, url):
        return f"{self.root}/redirect?{urllib.parse.quote(url, safe='')}"


@contextlib.contextmanager
def image_server(image):
    with _ImageServer(image) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
