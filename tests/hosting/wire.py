"""The two services as a program with no SDK sees them: plain HTTP, and manifests as dicts."""

import contextlib
import http.client
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from yarl import URL

from benchmarks.ports import free_port

# Nothing listens here.
NOWHERE = f"http://127.0.0.1:{free_port()}"


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def problem(self):
        assert self.headers["Content-Type"] == "application/problem+json", self
        assert self.json["status"] == self.status
        return self.status, self.json["code"]

    @property
    def pointers(self):
        return [error["pointer"] for error in self.json["errors"]]


def send(base, method, path, body=None, token=None, headers=None):
    """Bytes go as they are, and anything else as JSON."""
    url = URL(base)
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
    headers = (headers or {}) | ({"Authorization": f"Bearer {token}"} if token else {})
    with contextlib.closing(http.client.HTTPConnection(url.host, url.port, timeout=30)) as link:
        link.request(method, path, body, headers)
        response = link.getresponse()
        return Reply(response.status, response.headers, response.read())


def send_raw(base, request):
    """For requests that no HTTP client would write."""
    url = URL(base)
    with socket.create_connection((url.host, url.port), timeout=30) as link:
        link.sendall(request)
        with http.client.HTTPResponse(link) as response:
            response.begin()
            return Reply(response.status, response.headers, response.read())


def skill(skill_id="work", **fields):
    return {"skill_id": skill_id, "input_schema": {}, "output_schema": {}} | fields


def manifest(agent_id="worker", *skills, tags=(), **runtime):
    endpoint = f"{NOWHERE}/{runtime.get('instance_id', '')}"
    return {
        "agent_id": agent_id,
        "tags": list(tags),
        "skills": list(skills or [skill()]),
        "runtime": {"endpoint": endpoint} | runtime,
    }


def offer(cluster, body, token=None):
    return send(cluster.registry_url, "POST", "/v1/agents", body, token)


def register(cluster, *args, token=None, **fields):
    """Returns the instance_id."""
    reply = offer(cluster, manifest(*args, **fields), token)
    assert reply.status == 201, reply.body
    return reply.json["instance_id"]


def register_reachable(cluster, *args, **fields):
    """One that routers' checks can dial, since the registry answers for it. It runs no hop."""
    endpoint = f"{cluster.registry_url}/nobody/{fields.get('instance_id', '')}"
    return register(cluster, *args, endpoint=endpoint, **fields)


def beat(cluster, instance_id, agent_id="worker", token=None, **fields):
    body = {"agent_id": agent_id, "timestamp": 0, "load_level": 0} | fields
    return send(cluster.registry_url, "POST", f"/v1/instances/{instance_id}/heartbeat", body, token)


def listed(cluster, query="", token=None):
    """The registry's listing, by instance_id."""
    items = send(cluster.registry_url, "GET", f"/v1/agents?{query}", token=token).json["items"]
    return {item["instance_id"]: item for item in items}


def route(cluster, token=None, **task):
    reply = send(cluster.router_url, "POST", "/v1/route", task, token)
    assert reply.status == 200, reply.body
    return reply.json


@contextlib.contextmanager
def answering(answer):
    """A loopback server that gives one JSON answer. Yields its URL and the paths asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
