"""A web server on loopback with one image, and every way of not giving it."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.images.support import png


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, name, *rest = self.path.split("/", 2)
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(name, 200))
        self.send_header("location", rest[0] if rest else self.path)
        self.end_headers()
        with suppress(OSError):
            while name == "endless":
                self.wfile.write(bytes(1 << 16))
            while name == "slow" and not self.server.released.wait(0.02):
                self.wfile.write(b"\0")
            self.wfile.write(png())

    def log_message(self, *_):
        pass


@contextmanager
def image_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.asked, server.released = [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()
