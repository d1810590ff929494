"""A small office of agents, whose work ends in every way that work can. For pages to show."""

import contextlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import yaml

from agent_reach import Handoff, Hop, Reject, Task
from agent_reach.testing import Cluster

AGENTS = ("researcher", "analyst", "auditor", "writer", "mailer", "billing", "help-desk")
ADDRESSES = {"finance": "finance@example.com", "sales": "sales@example.com"}
PLANS = """
flows:
  - id: close-week
    input_schema: {type: object, required: [total], properties: {total: {type: number}}}
    steps:
      - {id: check, skill_id: check_totals}
      - id: book
        needs: [check]
        call: {target: payments, action: refund, params: input}
        compensate: {call: {target: mail, action: send, params: "{undo: input.total}"}}
      - {id: escalate, needs: [check], when: "!(steps.check)", tags: [support]}
      - id: announce
        needs: [book, escalate]
        approval_required: true
        skill_id: send
        payload: "{team: 'board', text: 'The week is closed.'}"
schedules:
  - id: leap-day
    cron: "0 2 29 2 *"
    timezone: Europe/Berlin
    task: {tags: [support], payload: {text: Is anyone there}}
"""


def token_of(identity_id):
    return f"token-of-{identity_id}"


@dataclass
class Figures:
    week: int
    revenue: list[float]


class Outside(ThreadingHTTPServer):
    """Stands in for every target. It answers 502, and does nothing, while it `is_down`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _OutsideHandler)
        self.is_down, self.accepted = False, []


class _OutsideHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not (is_down := self.server.is_down):
            self.server.accepted.append((self.path, json.loads(body or b"null")))
        self.send_response_only(502 if is_down else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"ok": false}' if is_down else b'{"ok": true}')

    do_GET = do_POST


class Office:
    """With `guarded`, there are identities: each agent, the caller `portal` and `on-call`.

    `pace` is called with the name of each skill as it works, and may block.
    """

    def __init__(self, settings=None, *, guarded=False):
        self._settings, self._guarded = settings or {}, guarded
        self.pace = lambda skill_id: None

    def __enter__(self):
        with contextlib.ExitStack() as exits:
            self.outside = exits.enter_context(Outside())
            threading.Thread(target=self.outside.serve_forever, args=(0.01,), daemon=True).start()
            exits.callback(self.outside.shutdown)
            self.settings = self._own_settings() | self._settings
            self.cluster = exits.enter_context(Cluster(self.settings))
            self.client = self.cluster.client(token_of("portal"))
            self.operator = self.cluster.client(token_of("on-call"))
            self._hire()
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._exits.close()

    def report(self, team="finance", **options):
        """A chain of four agents. The last one fails for a team that has no address."""
        context = {"goal": f"Send the weekly report to {team}"}
        task = Task(tags=["weekly-report"], payload={"week": 51, "team": team}, context=context)
        return self.client.submit_task(task, **options)

    def refund(self, order_id="A-1042"):
        """Waits for approval before its first hop."""
        payload = {"order_id": order_id, "amount": 129.5, "reason": "damaged"}
        return self.client.submit_task(Task(skill_id="refund", payload=payload))

    def complaint(self, text="My lawyer will be in touch."):
        """Rejected, so it waits for a person."""
        return self.client.submit_task(Task(tags=["support"], payload={"text": text}))

    def close_week(self):
        """A flow. It waits for approval before its last step, which fails, and is rolled back."""
        return self.client.submit_task(Task(flow="close-week", payload={"total": 15860.5}))

    def dead_letter(self, subject="Your order has shipped"):
        self.outside.is_down = True
        try:
            params = {"to": "customer@example.com", "subject": subject}
            return self.client.reach("mail", "send", params, check=False)
        finally:
            self.outside.is_down = False

    def held_call(self):
        return self.client.reach("payments", "pay_out", {"amount": 4200}, wait=0, check=False)

    def _own_settings(self):
        url = f"http://127.0.0.1:{self.outside.server_port}"
        quick = {"backoff_ms": 1, "statuses": [502]}
        actions = {
            "warehouse": {"query": {"method": "GET", "path": "/sales/{week}"}},
            "mail": {"send": {"path": "/messages"}},
            "payments": {
                "refund": {"path": "/refunds"},
                "pay_out": {"path": "/payouts", "approval_required": True},
            },
        }
        targets = [
            {
                "id": name,
                "base_url": url,
                "actions": each,
                "retry": quick,
                "rate_limit": "1000/second",
            }
            for name, each in actions.items()
        ]
        identities = [
            {"id": name, "token": token_of(name), "allowed_targets": list(actions)}
            for name in (*AGENTS, "portal")
        ]
        identities.append({"id": "on-call", "token": token_of("on-call"), "roles": ["operator"]})
        plans = yaml.safe_load(PLANS)
        settings = {"targets": targets, "router": {"retry_backoff_sec": 0.01}, **plans}
        return settings | ({"agents": identities} if self._guarded else {})

    def _hire(self):
        researcher, analyst, auditor, writer, mailer, billing, help_desk = (
            self.cluster.agent(name, token=token_of(name), tags=[team], max_concurrency=8)
            for name, team in zip(AGENTS, ["reports"] * 5 + ["customers"] * 2, strict=True)
        )

        @researcher.skill(tags=["weekly-report"], avg_duration_sec=10)
        def gather(week: int, hop: Hop) -> Handoff[Figures]:
            """Fetch one week's sales from the warehouse."""
            hop.reach("warehouse", "query", {"week": week})
            self.pace("gather")
            figures, gap = Figures(week, [8120.5, 7740.0]), "Friday is missing"
            return Handoff(figures, tags=["analyse"], already_done=["gathered"], blockers=[gap])

        @analyst.skill(avg_duration_sec=10)
        def analyse(payload: Figures, hop: Hop) -> Handoff[dict]:
            """Total the figures, and have the total checked."""
            hop.log("estimating Friday from the week before", level="warning")
            self.pace("analyse")
            total = sum(payload.revenue)
            hop.delegate(Task(skill_id="check_totals", payload={"total": total}))
            facts = [f"revenue was {total:,.2f}"]
            return Handoff({"total": total}, tags=["write"], key_facts=facts, blockers=[])

        @auditor.skill
        def check_totals(total: float) -> bool:
            self.pace("check_totals")
            return total > 0

        @writer.skill(avg_duration_sec=10)
        def write(total: float, hop: Hop) -> Handoff[dict]:
            """Put findings into words."""
            hop.stream(text := f"Revenue came to {total:,.2f} this week.")
            self.pace("write")
            return Handoff({"text": text}, tags=["send"], already_done=["wrote the report"])

        @mailer.skill
        def send(text: str, hop: Hop) -> str:
            """Mail a text to the team that asked for it."""
            self.pace("send")
            address = ADDRESSES[(hop.task_payload or hop.payload)["team"]]
            hop.reach("mail", "send", {"to": address, "text": text}, request_id=f"report-{address}")
            return address

        @billing.skill(approval_required=True, at_most_once=True)
        def refund(
            order_id: str, amount: float, hop: Hop, reason: Literal["damaged", "late"] = "late"
        ) -> float:
            """Pay a customer back."""
            hop.reach("payments", "refund", {"order": order_id, "amount": amount})
            return amount

        @help_desk.skill(tags=["support"])
        def answer(text: str) -> str:
            """Answer a customer's message."""
            if "lawyer" in text:
                raise Reject("a legal dispute")
            return "Thank you for writing."
