import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

_REPLY = b'{"usage": {"prompt_tokens": 30, "completion_tokens": 5}}'


class _Sink(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.append((self.path, self.headers, body))
        self.send_response(200)
        reply = _REPLY if self.path.startswith("/llm") else b""
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *args):
        pass


@pytest.fixture
def sink():
    """It keeps whatever is posted to it: a target, a model and a collector of spans."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Sink) as server:
        server.received, server.url = [], f"http://127.0.0.1:{server.server_port}"
        llm = {"id": "llm", "api": "openai", "base_url": f"{server.url}/llm"}
        llm["prices"] = {"small": {"input": 1e5}}
        server.settings = {"targets": [{"id": "sink", "base_url": f"{server.url}/target"}, llm]}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
