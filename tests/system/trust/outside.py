"""An outside system at its most careless: whatever it answers, it quotes the whole request."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# A request's path chooses one of these ways to answer it.
MANNERS = "ok", "refuses", "breaks", "moves", "babbles", "stammers", "drops"
_STATUSES = {"ok": 200, "refuses": 401, "breaks": 503, "moves": 307}


@contextlib.contextmanager
def quoting():
    """Yields its address, and the requests that it has heard."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            fields = [f"{name}: {value}" for name, value in self.headers.items()]
            heard.append(quoted := " ".join([self.requestline, *fields, body]))
            manner = next((each for each in MANNERS if f"/{each}" in self.path), "refuses")
            if manner == "babbles":
                self.wfile.write(f"{quoted}\r\n\r\n".encode())
            elif manner == "stammers":
                self.wfile.write(f"HTTP/1.1 200 OK\r\nX-IncomingCall: {quoted}\r\n".encode())
            elif manner != "drops":
                self.send_response(_STATUSES[manner])
                self.send_header("Content-Type", "application/json")
                self.send_header("Location", self.path.replace("/moves", "/refuses"))
                self.end_headers()
                self.wfile.write(json.dumps({"asked": quoted}).encode())

        do_GET = do_POST = do_CONNECT = answer

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", heard
        finally:
            server.shutdown()
