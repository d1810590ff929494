import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from agent_reach import Handoff, Reject
from agent_reach.testing import Cluster
from agent_reach_cli import main

# Markup, a colour, a window title, a C1 code, a carriage return and a change of direction.
NASTY = "[bold]x[/] \x1b[31m \x1b]0;t\x07 \x9b2J \r \u202e :smile:"


def assert_harmless(shown):
    assert "[bold]x[/]" in shown
    assert not set("\x1b\x07\x9b\r\u202e") & set(shown)


def run(*args, code=0, env=None, stdin=None):
    result = CliRunner().invoke(
        main, list(map(str, args)), stdin, {"COLUMNS": "80", **(env or {})}, catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    return result


@pytest.fixture
def cli(cluster):
    def invoke(*args, env=None, **options):
        return run(*args, env=cluster.env | (env or {}), **options)

    invoke.json = lambda *args, **options: json.loads(invoke(*args, "--json", **options).stdout)
    return invoke


@pytest.fixture
def worker(cluster):
    agent = cluster.agent("worker", tags=["work"])
    anything = {"input_schema": {}, "output_schema": {}}

    @agent.skill(**anything)
    def echo(payload):
        return payload

    @agent.skill(approval_required=True, **anything)
    def pay(payload):
        return payload

    @agent.skill(**anything)
    def refuse(payload):
        raise Reject("not mine")

    @agent.skill
    def count(text: str, by: int = 1) -> int:
        """Count the words."""
        return len(text.split()) * by

    @agent.skill(**anything)
    def relay(payload):
        return Handoff(payload["send"], tags=[payload["to"]])

    return agent


class _Target(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        self.send_response(self.server.status)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"ok")

    def log_message(self, *args):
        pass


@pytest.fixture
def target():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Target) as server:
        server.received, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def cluster(request, target):
    bank = {
        "id": "bank",
        "base_url": f"http://127.0.0.1:{target.server_port}",
        "retry": {"max_attempts": 1},
        "actions": {
            "note": {"path": "/note"},
            "wire": {"path": "/wire", "approval_required": True},
        },
    }
    marker = request.node.get_closest_marker("settings")
    with Cluster({"targets": [bank], **(marker.args[0] if marker else {})}) as running:
        yield running
