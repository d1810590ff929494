"""Random trees of calls, steps and waits, against a target that counts.

`TREES` and `SEED` in the environment give more, on both databases. Without them it runs on one:
PostgreSQL if that is installed, since there two routers' transactions really overlap.
"""

import contextlib
import json
import math
import os
import threading
import time
import uuid
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from random import Random

import pytest

from agent_reach import AgentReachError, Client
from agent_reach.protocol.tasks import FINAL
from benchmarks.processes import Deployment, Ledger, wait_until
from benchmarks.servers import find_program
from tests.system.crashes.fickle_agent import task_for

TREES, SEED = int(os.environ.get("TREES", 16)), int(os.environ.get("SEED", 1))
JOURNALS = ["postgres" if find_program("initdb") else "sqlite"]
if os.environ.keys() & {"TREES", "SEED"}:
    JOURNALS = ["sqlite", "postgres"]
KINDS = {"call": 9, "delegate": 4, "step": 4, "ask": 1, "receive": 1, "sleep": 1}  # by weight
LISTED = 599
# A status, or None to hang up; and whether the target has acted by then.
TRUTHFUL = [(200, True)] * 8 + [
    (303, True),
    *((each, False) for each in (429, "503 later", LISTED)),
]
TRUTHFUL += [(422, False), (307, False), (308, False)]
DOUBTFUL = [(each, acts) for each in (None, 500, 503, 520, 301, 302) for acts in (True, False)]


class Bank(ThreadingHTTPServer):
    """It pays for every request that it acts on, and ignores Idempotency-Key."""

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Teller)
        self.paid, self.seen, self.given = [], Counter(), set()
        self.answers = TRUTHFUL * 2 + DOUBTFUL

    def handle_error(self, request, client_address):
        """A router was killed."""

    def has_paid(self, call_id):
        return any(key == call_id for _, key in self.paid)


class Teller(BaseHTTPRequestHandler):
    def do_POST(self):
        bank = self.server
        payment = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["payment"]
        bank.seen[payment] += 1
        status, acts = Random(f"{SEED} {payment} {bank.seen[payment]}").choice(bank.answers)
        bank.given.add((status, acts))
        if acts:
            bank.paid.append((payment, self.headers["Idempotency-Key"]))
        if status is not None:
            self.send_response_only(503 if status == "503 later" else status)
            if status == "503 later":
                self.send_header("Retry-After", "0")
            self.end_headers()


def plan(name, style, chance, depth=0, in_steps=""):
    """A `named` plan is faithful, but may die half way; so it names each call after its payment."""
    items = []
    for number in range(chance.randint(2, 3)):
        [kind] = chance.choices([*KINDS], [*KINDS.values()])
        kind = "call" if depth == 2 and kind in ("delegate", "step") else kind
        item = {"id": f"{name}.{number}", "kind": kind}
        place = f"{in_steps}{number}"  # unique within a hop, and the same in others
        if kind in ("delegate", "step"):
            item |= plan(item["id"], style, chance, depth + 1, place * (kind == "step"))
            item["key"] = chance.choice([None, f"part {place}"])
        elif kind == "call":
            names = [item["id"]] if style == "named" else [item["id"], f"payment {place}", None]
            item["name"] = chance.choice(names)
        items.append(item)
    return {"id": name, "style": style, "skill": chance.choice(["stay", "suspend"]), "items": items}


class Operator:
    """Looks at the bank's books, and says what is true. No two answers or signals are alike."""

    def __init__(self, client, bank):
        self.client, self.bank, self.held, self._first_seen = client, bank, {}, {}

    def settle(self):
        for call in self.client.list_calls(state="unknown", limit=1000):
            seen_at = self._first_seen.setdefault((call.call_id, call.attempt_count), time.time())
            if time.time() > seen_at + 0.5:  # a dead router's request may still be on its way
                with contextlib.suppress(AgentReachError):
                    self.client.resolve_call(call.call_id, applied=self.bank.has_paid(call.call_id))
        for call in self.client.list_calls(state="awaiting_approval", limit=1000):
            self.held[call.call_id] = call.params["payment"]
            with contextlib.suppress(AgentReachError):
                self._decide(call)
        for task in self.client.list_tasks(state="awaiting_input", limit=1000):
            with contextlib.suppress(AgentReachError):
                answer = f"{task.hold.reason} {uuid.uuid4()}"
                self.client.answer(task.task_id, task.hold.hold_id, answer)
        for task in self.client.list_tasks(state="waiting", limit=1000):
            if task.waiting_for.reason == "signal":
                signal_id = str(uuid.uuid4())
                for _ in "12":  # as a webhook may come twice
                    with contextlib.suppress(AgentReachError):
                        self.client.signal(task.task_id, "go", signal_id, signal_id=signal_id)

    def _decide(self, call):
        for earlier in call.hold.pending["may_repeat"]:
            if earlier["params"]["payment"] == call.params["payment"]:
                try:
                    return self.client.resolve_call(call.call_id, same_as=earlier["call_id"])
                except AgentReachError as error:
                    if error.code not in ("wrong_state", "invalid_request"):  # it did nothing
                        raise
        self.client.approve_call(call.call_id, call.hold.hold_id)

    def see_through(self, tasks):
        def are_over():
            self.settle()
            return all(self.client.get_task(each.task_id).state in FINAL for each in tasks)

        wait_until(are_over, timeout=60 + 2 * TREES, every=0.2)
        return [self.client.get_task(each.task_id) for each in tasks]


def check_memory(seen):
    """Every attempt got the same from a step or a wait, and none ran a step that had finished."""
    values, finished_at, receivers = defaultdict(set), {}, defaultdict(set)
    for what, kind, scope, name, value, began_at, at in seen:
        if what == "ran":
            assert began_at < finished_at.get((scope, name), math.inf), f"{name} ran again"
        elif kind != "call":
            values[scope, name].add(value)
            finished_at.setdefault((scope, name), at)
            assert kind != "ask" or value.startswith(f"{name} "), f"{name} got another's answer"
            if kind == "receive":
                receivers[value].add(name)
    assert {key: got for key, got in values.items() if len(got) > 1} == {}
    assert [names for names in receivers.values() if len(names) > 1] == []
    # The run has replayed each kind.
    times = Counter((kind, scope, name) for what, kind, scope, name, *_ in seen if what == "got")
    assert {key[0] for key, count in times.items() if count > 1} == KINDS.keys() - {"delegate"}


@pytest.mark.timeout(240 + 10 * TREES)
@pytest.mark.journals(*JOURNALS)
@pytest.mark.long
def test_no_effect_or_finished_step_is_repeated_and_no_faithful_retry_is_held(journal_url):
    chance, bank = Random(SEED), Bank()
    threading.Thread(target=bank.serve_forever, daemon=True).start()
    target = {
        "id": "bank",
        "base_url": f"http://127.0.0.1:{bank.server_port}",
        "retry": {"backoff_ms": 1, "max_attempts": 2, "statuses": [LISTED]},
        "actions": {"pay": {}},
    }
    router = {"journal": journal_url, "lease_sec": 1, "max_attempts": 8, "retry_backoff_sec": 0.02}
    with Deployment({"targets": [target], "router": router}, routers=2) as site:
        agents = [site.python("-m", "tests.system.crashes.fickle_agent", site.dir) for _ in "12"]
        wait_until(lambda: len(site.instances()) == 2, timeout=60, every=0.1)
        client = Client(site.router_urls)
        operator = Operator(client, bank)

        def start(style, count):
            plans = [plan(f"{style}-{chance.getrandbits(32)}", style, chance) for _ in range(count)]
            return [client.submit_task(task_for(each), wait=0) for each in plans]

        tasks, started = [], len(agents)
        victims = cycle([site.routers[0], agents[0], site.routers[1], agents[1]])
        for victim in islice(victims, TREES // 8):
            tasks += start("fickle", 8) + start("named", 4)
            time.sleep(chance.uniform(0, 0.3))
            operator.settle()
            victim.kill()
            victim.start()
            started += victim in agents
            wait_until(lambda: len(site.instances()) == started, 60, 0.1)  # noqa: B023 (awaited)
        failed = [each for each in operator.see_through(tasks) if each.state != "succeeded"]
        operator.see_through([client.retry(each.task_id, wait=0) for each in failed])
        met_doubt = bank.given & set(DOUBTFUL)

        bank.answers = TRUTHFUL  # a call in doubt holds its unnamed neighbours, and rightly
        faithful = operator.see_through(start("faithful", TREES // 2))
        calls = client.list_calls(limit=100_000)
        attempts = [each for task in client.list_tasks(limit=100_000) for each in task.attempts]
        seen = [json.loads(line) for line in Ledger(site.dir / "seen").counts()]
        logs = "".join(each.log for each in site.routers)
    bank.shutdown()

    assert [
        payment
        for payment, times in Counter(payment for payment, _ in bank.paid).items()
        if times > 1
    ] == []
    believed = {name for _, kind, _, name, *_ in seen if kind == "call"}
    assert len(believed) > TREES and believed - {payment for payment, _ in bank.paid} == set()
    for call in calls:
        if call.state in ("delivered", "failed", "denied") and not call.same_as:
            assert (call.effect == "applied") == bank.has_paid(call.call_id), call
    assert [payment for payment in operator.held.values() if not payment.startswith("fickle")] == []
    assert {each.state for each in faithful} == {"succeeded"}
    assert "Traceback" not in logs
    check_memory(seen)
    # The run has met what it is about.
    assert len(met_doubt) >= 6 and bank.given >= set(TRUTHFUL)
    assert any(call.same_as for call in calls) and any(call.findings for call in calls)
    assert sum(each.status == "suspended" for each in attempts) > TREES / 2
    assert sum(call.repeat_count for call in calls) > TREES
