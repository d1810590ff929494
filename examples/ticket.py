"""An agent is killed just after it opens a ticket. Its replacement asks again, in other words.

If the call is named after what it is about, the replacement gets the first reply. If it has no
name, it is held, and a person says that it is the same. Either way the ticket system sees one
request.
Run it with `python examples/ticket.py`.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from agent_reach import AgentRuntime, Hop, Task
from agent_reach.testing import Cluster

tickets = []


class TicketSystem(BaseHTTPRequestHandler):
    """It opens a ticket for every request, and knows nothing of repeats."""

    def do_POST(self):
        tickets.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response_only(201)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"number": len(tickets), **tickets[-1]}).encode())


def support(order: str, is_named: bool, hop: Hop) -> dict:
    title = "No sound" if hop.attempt == 1 else "The speaker is silent"  # as a model might
    name = f"ticket-{order}" if is_named else None
    call = hop.reach("tickets", "create", {"title": title}, request_id=name)
    if hop.attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)  # kill -9, before the router has an answer
    return {"asked_for": title, "got": call.data}


def be_an_agent():
    with AgentRuntime("support-agent") as runtime:
        runtime.skill(support)
        print("ready", flush=True)
        sys.stdin.read()  # until `main` lets go


def start_agent(cluster):
    args, env = [sys.executable, __file__, "agent"], os.environ | cluster.env
    agent = subprocess.Popen(args, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    agent.stdout.readline()
    return agent


def carry_through(client, task):
    result = client.submit_task(task)
    if hold := result.hold:
        [earlier] = hold.pending["may_repeat"]
        print(f"  Held as a {hold.kind}:", hold.pending["params"], "after", earlier["params"])
        client.resolve_call(hold.pending["call_id"], same_as=earlier["call_id"])
    return client.wait(result.task_id)


def main():
    logging.getLogger("agent_reach").setLevel(logging.ERROR)  # the death is no surprise here
    server = HTTPServer(("127.0.0.1", 0), TicketSystem)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    target = {
        "id": "tickets",
        "base_url": f"http://127.0.0.1:{server.server_port}",
        "actions": {"create": {"method": "POST", "path": "/tickets"}},
    }

    for is_named in (True, False):
        tickets.clear()
        print("With a request_id:" if is_named else "With none:")
        with Cluster({"targets": [target]}) as it, start_agent(it) as one, start_agent(it) as other:
            task = Task(tags=["support"], payload={"order": "A-1", "is_named": is_named})
            result = carry_through(it.client(), task)
        print("  The agents' exit codes:", sorted([one.returncode, other.returncode]))
        print(f"  The task {result.state} at attempt {len(result.attempts)}:", result.output)
        print("  The ticket system saw", tickets)


if __name__ == "__main__":
    if sys.argv[1:] == ["agent"]:
        be_an_agent()
    else:
        main()
