"""A refund as a flow: assess, pay once a person approves, then mail the customer.

When the mail cannot be sent, the payment is taken back. Run it with `python examples/refund.py`.
"""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import yaml

from agent_reach import Task
from agent_reach.testing import Cluster

SETTINGS = """
targets:
  - id: billing
    base_url: http://127.0.0.1:PORT
    actions:
      create: {method: POST, path: /refunds}
      delete: {method: DELETE, path: "/refunds/{id}", idempotent: true}
flows:
  - id: refund
    steps:
      - {id: assess, skill_id: assess}
      - id: pay
        needs: [assess]
        when: steps.assess.eligible
        approval_required: true
        call:
          target: billing
          action: create
          params: "{id: input.order, amount: steps.assess.amount}"
        compensate: {call: {target: billing, action: delete, params: "{id: steps.pay.id}"}}
      - {id: mail, needs: [pay], skill_id: mail, payload: "{to: input.email}"}
    output: steps.pay
"""

refunds = {}


class Billing(BaseHTTPRequestHandler):
    def do_POST(self):
        refund = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        refunds[refund["id"]] = refund["amount"]
        self.answer(refund)

    def do_DELETE(self):
        self.answer(refunds.pop(self.path.removeprefix("/refunds/")))

    def answer(self, value):
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


def assess(order: str) -> dict:
    return {"eligible": True, "amount": {"17": 25, "42": 480}[order]}


def mail(to: str) -> str:
    if "@" not in to:
        raise ValueError(f"{to} is no address")
    return "sent"


def main():
    logging.getLogger("agent_reach").setLevel(logging.CRITICAL)  # the failure is no surprise here
    server = HTTPServer(("127.0.0.1", 0), Billing)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    with Cluster(yaml.safe_load(SETTINGS.replace("PORT", str(server.server_port)))) as cluster:
        cluster.agent("assessor").skill(assess)
        cluster.agent("mailer").skill(mail)
        client = cluster.client()

        for order, email in ("17", "kim@example.com"), ("42", "nowhere"):
            run = client.submit_task(Task(flow="refund", payload={"order": order, "email": email}))
            print("The operator approves", run.hold.pending["params"])
            client.approve(run.task_id, run.hold.hold_id)
            run = client.wait(run.task_id)
            print(f"The run {run.state}:", ", ".join(f"{s.step_id} {s.state}" for s in run.steps))

    print("Billing holds", refunds)


if __name__ == "__main__":
    main()
