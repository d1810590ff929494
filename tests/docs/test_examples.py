import json
import sys
import urllib.error
import urllib.request

import pytest

from agent_reach import Task
from benchmarks.processes import ROOT, wait_until
from tests.docs.running import in_background, output_of

ONE_TICKET = [
    "The agents' exit codes: [-9, 0]",
    "The task succeeded at attempt 2: "
    "{'asked_for': 'The speaker is silent', 'got': {'number': 1, 'title': 'No sound'}}",
    "The ticket system saw [{'title': 'No sound'}]",
]
EXPECTED = {
    "report.py": [
        "reader -> analyst -> writer (succeeded)",
        "# Sales by region",
        "| north | 760 |",
        "| east | 240 |",
        "- Line 5 was left out: it has no usable figures.",
        "- The north brings in 63% of the revenue.",
    ],
    "customer_service.py": [
        "Reply: We are open from 9 to 5.",
        "front-desk: rejected, refund-desk: handoff, cashier: done",
        "Reply: We have refunded 25 for order 17.",
        "The operator approves {'order': '42', 'amount': 480}",
        "Reply: We have refunded 480 for order 42.",
        "The operator answers, as it was rejected 2 times in a row: no known order is named",
        "Reply: Sorry! We will move it.",
    ],
    "ticket.py": [
        "With a request_id:",
        *ONE_TICKET,
        "With none:",
        "Held as a possible_repeat: {'title': 'The speaker is silent'} after {'title': 'No sound'}",
        *ONE_TICKET,
    ],
    "onboarding.py": [
        "Researching Acme",
        "Which plan? team",
        "Meanwhile it waits for the signal signed",
        "The task succeeded: {'profile': {'company': 'Acme', 'seats': 40}, "
        "'plan': 'team', 'signed': {'by': 'kim'}}",
    ],
    "session.py": [
        "barista: One croissant.",
        "barista: Small or large?",
        "barista: One large coffee.",
        "barista: That is 6 for your croissant and large coffee, kim.",
    ],
    "refund.py": [
        "The operator approves {'id': '17', 'amount': 25}",
        "The run succeeded: assess succeeded, pay succeeded, mail succeeded",
        "The operator approves {'id': '42', 'amount': 480}",
        "The run failed: assess succeeded, pay compensated, mail failed",
        "Billing holds {'17': 25}",
    ],
    "nightly.py": [
        "It is next due at 18:00 UTC",
        "The run succeeded: shops -> takings -> report -> send",
        "Takings: north 760, east 240, west 0",
    ],
    "policy.py": ["A budget of 10 buys: medium"],
    "web_app.py": [
        "The page shows {'kettle': 5, 'teapot': 2}",
        "The task succeeded with {'left': 3}",
        "The page shows {'kettle': 3, 'teapot': 2}",
    ],
    "streaming_chat.py": [
        f"tutor: len(): {len.__doc__}",
        "you:   Say that again?",
        f"tutor: sorted(): {sorted.__doc__.splitlines()[0]}",
    ],
}


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_a_python_example_prints_its_story(name, tmp_path):
    shown = output_of([sys.executable, ROOT / "examples" / name], cwd=tmp_path)

    later_lines = map(str.strip, shown.splitlines())
    for line in EXPECTED[name]:
        assert line in later_lines, shown


def send(method, url, body=None, headers=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, headers or {}, method=method)
    try:
        with urllib.request.urlopen(request, timeout=30) as reply:
            return json.loads(reply.read() or "null")
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.code


@pytest.fixture
def node_agent(program, cluster, tmp_path):
    args = [program("node"), ROOT / "examples" / "node_agent.mjs"]
    with in_background(args, tmp_path, cluster.env) as agent:
        wait_until(lambda: "registered" in agent.log, timeout=60)
        yield agent


def instances(cluster):
    return send("GET", f"{cluster.registry_url}/v1/agents")["items"]


def test_the_node_agent_does_tasks_and_leaves_on_sigterm(node_agent, cluster, client):
    def count(text):
        return client.submit_task(Task(tags=["count_words"], payload={"text": text}))

    assert count("To be or not to see").output == {"words": 6, "commonest": "to"}
    assert count("?!").attempts[0].status == "rejected"

    assert node_agent.terminate() == 0
    assert instances(cluster) == []


def test_the_node_agent_checks_the_token_and_runs_a_repeat_once(node_agent, cluster):
    [instance] = send("GET", f"{cluster.registry_url}/v1/snapshot")["instances"]
    runtime = instance["manifest"]["runtime"]

    def post(token):
        headers = {"Authorization": f"Bearer {token}", "Idempotency-Key": "t:1:1"}
        return send("POST", runtime["endpoint"], {"payload": {"text": "one"}}, headers)

    assert post("wrong") == 401
    done = {"status": "done", "output": {"words": 1, "commonest": "one"}}
    assert [post(runtime["auth_token"]), post(runtime["auth_token"])] == [done, done]
    node_agent.terminate()
    assert node_agent.log.count("running t:1:1") == 1


@pytest.mark.settings({"registry": {"ttl_sec": 2}})
def test_the_node_agent_registers_again_when_it_is_forgotten(node_agent, cluster):
    instance_id = node_agent.log.split()[2]

    send("DELETE", f"{cluster.registry_url}/v1/instances/{instance_id}")

    [back] = wait_until(lambda: [e for e in instances(cluster) if e["last_heartbeat_timestamp"]])
    assert back["instance_id"] == instance_id
    assert node_agent.log.count("registered") >= 2
