"""Two ways to run a handler against one script: with a FakeHop, and with the real services."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agent_reach import Fail, Task
from agent_reach.agent.waits import ASKED_AGAIN
from agent_reach.testing import Cluster, FakeHop, Reply
from agent_reach.testing.script import Script

ATTEMPTS = 2
TASK_FIELDS = "task_id", "context", "intent", "labels", "on_behalf_of", "session_id"


@dataclass
class Seen:
    """What both can tell of a hop."""

    output: object = None
    error: str | None = None
    questions: list = field(default_factory=list)
    subtasks: list = field(default_factory=list)  # their payloads
    calls: list = field(default_factory=list)  # what reached the target
    steps: list = field(default_factory=list)
    notes: list = field(default_factory=list)


def with_a_fake(handler, payload=None, **script):
    hop = FakeHop(models={"llm": "http://127.0.0.1:1"}, mcp_url="http://127.0.0.1:1", **script)
    while True:
        with contextlib.suppress(Exception):
            hop.run(handler, payload or {})
        if hop.attempt == ATTEMPTS or not hop.error or hop.error.code != "handler_error":
            break
        hop = hop.next_attempt()
    return Seen(
        hop.output,
        hop.error and hop.error.code,
        hop.questions,
        [each.payload for each in hop.subtasks],
        [(each.name, each.params) for each in hop.calls],
        [*hop.steps],
        [(each.type, each.data) for each in hop.notes if each.type != "usage"],
    )


class _Shop(BaseHTTPRequestHandler):
    def do_POST(self):
        params = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        name = f"shop:{self.path[1:]}"
        self.server.seen.calls.append((name, params))
        reply = self.server.script.take(name, params, name)
        if isinstance(reply, TimeoutError):
            return time.sleep(1.5)
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        body = json.dumps(reply.data).encode()
        self.send_response_only(reply.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def with_services(handler, payload=None, **script):
    seen = Seen()
    with ThreadingHTTPServer(("127.0.0.1", 0), _Shop) as shop:
        shop.seen = seen
        shop.script = Script("calls", script.get("calls", {}) | script.get("reads", {}))
        threading.Thread(target=shop.serve_forever, args=[0.01], daemon=True).start()
        try:
            with Cluster(_settings(shop.server_port)) as cluster:
                _run(cluster, handler, payload or {}, script, seen)
        finally:
            shop.shutdown()
    return seen


def _settings(port):
    shop = {
        "id": "shop",
        "base_url": f"http://127.0.0.1:{port}",
        "timeout_ms": 1000,
        "retry": {"max_attempts": 1},
        "actions": {"buy": {"path": "/buy"}, "stock": {"path": "/stock", "read_only": True}},
    }
    return {"targets": [shop], "router": {"max_attempts": ATTEMPTS, "retry_backoff_sec": 0.01}}


def _run(cluster, handler, payload, script, seen):
    agent, client = cluster.agent("tested"), cluster.client()
    subtasks = Script("subtasks", script.get("subtasks"))

    def helper(payload, hop):
        seen.subtasks.append(payload)
        outcome = subtasks.take(hop.skill_id, Task(payload=payload), "a sub-task")
        if isinstance(outcome, Fail):
            raise outcome
        return outcome

    for name in script.get("subtasks", ()):
        agent.skill(name)(helper)
    agent.skill("next")(lambda payload: payload)
    agent.skill("earlier")(lambda payload, hop: hop.context["said"])
    agent.skill(handler)
    for turn in script.get("history", ()):
        earlier = Task(task_id=turn["task_id"], skill_id="earlier", payload=turn["payload"])
        earlier.session_id, earlier.context = script["session_id"], {"said": turn["output"]}
        earlier.on_behalf_of = script["on_behalf_of"]
        client.submit_task(earlier)

    fields = {name: script[name] for name in TASK_FIELDS if name in script}
    record = client.submit_task(Task(skill_id=handler.__name__, payload=payload, **fields), wait=0)
    for name, entry in script.get("signals", {}).items():
        for data in entry if hasattr(entry, "__next__") else [entry]:
            if data is not TimeoutError:
                client.signal(record.task_id, name, data)
    record = _answer_until_the_end(client, record, script.get("answers"), seen)

    seen.output = record.output if record.state == "succeeded" else None
    seen.error = record.error and record.error.code
    if record.state == "unrouted" and record.reasons[0].code == "schema_mismatch":
        seen.error = "invalid_payload"
    events = client.events(record.task_id)
    seen.steps = [each.data["name"] for each in events if each.type == "step_run"]
    seen.notes = [(it.type, it.data) for it in events if it.type in ("progress", "text", "log")]


def _answer_until_the_end(client, record, answers, seen):
    answers, asked = Script("answers", answers), set()
    while not record.finished_at:
        if (hold := record.hold) and hold.hold_id not in asked:
            asked.add(hold.hold_id)
            seen.questions.append(question := hold.pending["question"])
            answer = answers.take(question.partition(ASKED_AGAIN)[0], question, question)
            if not isinstance(answer, TimeoutError):
                client.answer(record.task_id, hold.hold_id, answer)
        record = client.wait(record.task_id, timeout=0.02)
    return record
