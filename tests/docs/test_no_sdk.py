"""An agent that knows only docs/reference/no-sdk.md. It sends that page's own requests."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks.processes import wait_until
from tests.docs.test_examples import send
from tests.docs.test_pages import blocks

SHOWN = [json.loads(each) for each in blocks("docs/reference/no-sdk.md", "json")]
[MANIFEST] = [each for each in SHOWN if "skills" in each]
[REPORT] = [each for each in SHOWN if "step" in each]
[WAITS] = [each for each in SHOWN if isinstance(each, list) and "key" in each[0]]


class Agent(ThreadingHTTPServer):
    def __init__(self, router_url):
        super().__init__(("127.0.0.1", 0), Endpoint)
        self.router_url, self.researched, self.second_reports = router_url, 0, []

    def onboard(self, hop):
        task, token = f"{self.router_url}/v1/tasks/{hop['task_id']}", hop["hop_token"]

        def post(path, body):
            return send("POST", f"{task}/{path}", body | {"hop_token": token})

        kept = {}
        if hop["is_repeat"]:
            page = send("GET", f"{task}/steps", headers={"Agent-Reach-Hop-Token": token})
            kept = {each["name"]: each.get("result") for each in page["items"]}
            post("steps", {"replayed": [*kept]})
        if "profile" not in kept:
            self.researched += 1
            kept["profile"] = (post("steps", REPORT) or REPORT["step"])["result"]
            self.second_reports.append(post("steps", {"step": {"name": "profile", "result": 0}}))

        results = []
        for wait in WAITS:
            shorter = {"sleep_sec": 0.2} if "sleep_sec" in wait else {}
            record = post("waits?wait=0", wait | shorter)
            if record["state"] == "pending":
                return {"status": "suspended", "waiting_for": [record["wait_id"]]}
            results.append(record["result"])
        return {"status": "done", "output": [kept["profile"], *results]}


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        hop = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = json.dumps(self.server.onboard(hop)).encode()
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(answer)


@pytest.fixture
def agent(cluster):
    with Agent(cluster.router_url) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        skills = [{"skill_id": "onboard", "input_schema": True, "output_schema": True}]
        runtime = {"endpoint": f"http://127.0.0.1:{server.server_port}/"}
        manifest = MANIFEST | {"skills": skills, "runtime": runtime}
        send("POST", f"{cluster.registry_url}/v1/agents", manifest)
        yield server
        server.shutdown()


@pytest.mark.settings({"router": {"max_attempts": 1}})
def test_it_keeps_a_step_and_is_suspended_for_an_answer_a_signal_and_a_time(cluster, agent):
    task = f"{cluster.router_url}/v1/tasks/acme"

    def suspended_as(state):
        record = send("GET", task)
        is_suspended = record["attempts"][-1]["status"] == "suspended"
        return record["state"] == state and is_suspended and record

    send("POST", f"{cluster.router_url}/v1/tasks", {"task_id": "acme", "tags": ["onboard"]})
    hold = wait_until(lambda: suspended_as("awaiting_input"))["hold"]
    assert hold["pending"] == {name: WAITS[0][name] for name in ("question", "schema")}
    assert send("POST", f"{task}/answer", {"hold_id": hold["hold_id"], "answer": "gold"}) == 422
    send("POST", f"{task}/answer", {"hold_id": hold["hold_id"], "answer": "team"})
    assert wait_until(lambda: suspended_as("waiting"))["waiting_for"]["wanted"] == "signed"
    assert send("POST", f"{task}/signals", {"name": "signed", "data": {"by": "kim"}}) is None

    done = send("GET", f"{task}?wait=20")

    assert done["output"] == [{"seats": 40}, "team", {"by": "kim"}, None]
    assert {each["status"] for each in done["attempts"][:-1]} == {"suspended"}
    assert (agent.researched, agent.second_reports) == (1, [REPORT["step"]])
    assert send("GET", f"{task}/steps", headers={"Agent-Reach-Hop-Token": "over"}) == 409
