import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class _Sink(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.append((self.path, self.headers, body))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def sink():
    """It keeps whatever is posted to it, so it serves as a target and as a collector of spans."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Sink) as server:
        server.received, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.settings = {"targets": [{"id": "sink", "base_url": f"{server.url}/target"}]}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
