"""The services run as processes here: clusters within one process would share their counts."""

import contextlib
import re
import subprocess
import urllib.request

import pytest
import yaml

from agent_reach import AgentRuntime, CallError, Client, Hop, RetryLater, Task
from agent_reach_hosting.metrics import Metrics, Series
from benchmarks.ports import free_port
from benchmarks.processes import ROOT, Deployment, wait_until
from tests.system.telemetry.scraping import scrape, total

ANYTHING = {"input_schema": {}, "output_schema": {}}
ODD_SKILL = 'say "摘要" \\n'


def think(hop: Hop):
    key = hop.model("llm")
    url, headers = f"{key['base_url']}/chat/completions", {"x-api-key": key["api_key"]}
    urllib.request.urlopen(urllib.request.Request(url, b'{"model": "small"}', headers)).close()
    if hop.attempt == 1:
        raise RetryLater(0)


@contextlib.contextmanager
def worker(registry_url, router_url):
    with AgentRuntime("worker", registry=registry_url, router=router_url) as agent:
        agent.skill(ODD_SKILL, **ANYTHING)(lambda payload: payload)
        agent.skill("broken", **ANYTHING)(lambda payload: 1 / 0)
        agent.skill("held", approval_required=True, **ANYTHING)(lambda payload: payload)
        agent.skill(think)
        with Client(router_url) as client:
            yield client


@pytest.fixture
def busy(sink):
    """Services that have seen a little of everything."""
    absent_peer = {"registry": {"peers": [f"http://127.0.0.1:{free_port()}"]}}
    with (
        Deployment(sink.settings | absent_peer) as services,
        worker(services.registry_url, services.router_url) as client,
    ):
        for skill_id in (ODD_SKILL, ODD_SKILL, "broken", "held", "absent", "think"):
            client.submit_task(Task(skill_id=skill_id))
        client.submit_task(Task(skill_id="awaited", on_unrouted="wait"), wait=0)
        for _ in range(3):
            client.reach("sink", request_id="same")
        for number in range(4):
            with pytest.raises(CallError):
                client.reach(f"unheard-of-{number}")
        yield services


def test_the_counts_are_of_what_happened(busy):
    router, registry = busy.router_url, busy.registry_url

    assert total(router, "tasks_accepted_total") == 7
    assert total(router, "tasks_waiting", reason="no_agent") == 1
    for state, count in {"succeeded": 3, "failed": 1, "unrouted": 1}.items():
        assert total(router, "task_seconds_count", state=state) == count
    assert total(router, "attempt_seconds_count", skill_id=ODD_SKILL, status="done") == 2
    assert total(router, "attempt_seconds_count", skill_id="broken", status="failed") == 3
    assert total(router, "backlog", kind="held_tasks") == 1
    assert total(router, "call_seconds_count", target_id="sink", state="delivered") == 1
    assert total(router, "call_repeats_total", target_id="sink") == 2
    assert total(router, "call_seconds_count", target_id="other", state="refused") == 4
    assert (total(router, "model_cost_total"), total(router, "model_replays_total")) == (3, 1)
    assert total(router, "problems_total", status="404") == 4
    assert total(router, "journal_up") == total(router, "known_instances") == 1
    assert total(registry, "instances", state="alive") == 1


def test_the_manual_lists_what_is_served_and_prometheus_accepts_it(busy, program):
    page = (ROOT / "docs/reference/telemetry.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `((?:agent_reach|gen_ai)_\w+)` \|(.*?)\|", page, re.M)
    served = {}
    for url in (busy.registry_url, busy.router_url):
        for family in scrape(url):
            labels = served.setdefault(family.name + "_total" * (family.type == "counter"), set())
            labels.update(key for each in family.samples for key in each.labels if key != "le")

    assert served == {name: set(re.findall(r"\w+", labels)) for name, labels in rows}
    for url in (busy.registry_url, busy.router_url):
        with urllib.request.urlopen(f"{url}/metrics") as reply:
            subprocess.run(
                [program("promtool"), "check", "metrics"], input=reply.read(), check=True
            )


def test_what_alerts_count_is_there_before_it_first_happens(cluster):
    with urllib.request.urlopen(f"{cluster.router_url}/metrics") as reply:
        served = reply.read().decode()

    assert 'agent_reach_problems_total{code="internal_error",status="500"} ' in served
    assert 'agent_reach_task_seconds_count{state="timed_out"} ' in served


def test_a_label_takes_so_many_values_and_loses_no_count():
    metrics = Metrics()
    series = Series(metrics.counter("seen", "For this test", ["name", "state"]))
    for number in range(1000):
        series[f"name-{number}", "early"].inc()
    series["name-0", "late"].inc()

    lines = re.findall(r"^agent_reach_seen_total(.*)", metrics.exposition().decode(), re.M)
    assert len(lines) == 202
    assert '{name="other",state="early"} 800.0' in lines
    assert '{name="name-0",state="late"} 1.0' in lines
    assert len(series) == 201


def test_any_worker_answers_with_the_sum_of_all():
    with Deployment() as services:
        url = f"http://127.0.0.1:{free_port()}"
        router = {"listen": url.removeprefix("http://"), "registry_urls": [services.registry_url]}
        path = services.dir / "workers.yaml"
        path.write_text(yaml.safe_dump({"router": router}))
        options = "--config", path, "--only", "router", "--workers", 2
        pool = services.python("-m", "agent_reach.server", *options, url=url)
        wait_until(lambda: '"listening"' in pool.log, timeout=60)
        with worker(services.registry_url, url):
            for _ in range(20):
                with Client(url) as client:  # a new connection, which either worker may take
                    client.submit_task(Task(skill_id=ODD_SKILL))

            assert {total(url, "tasks_accepted_total") for _ in range(10)} == {20}
            wait_until(lambda: total(url, "known_instances") == total(url, "journal_up") == 1)
        assert pool.terminate() == 0
