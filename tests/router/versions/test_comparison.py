"""The figures by which a person decides to roll on, roll back or retire."""

import pytest

from agent_reach import Hop, Task
from benchmarks.processes import wait_until
from tests.cli.conftest import run
from tests.router.versions.rollout import task

pytestmark = pytest.mark.journals("sqlite", "postgres")


class Throttled(Exception):
    status_code = 429


def test_open_work_from_before_there_were_versions_keeps_none(cluster, client, rollout):
    @cluster.agent("front").skill
    def outer(hop: Hop):
        hop.delegate(task("pause"))

    def begin(request, waiting):
        task_id = client.submit_task(request, wait=0).task_id
        wait_until(lambda: len(client.list_tasks(state="waiting")) >= waiting)
        return task_id

    rollout.deploy(None)
    client.submit_task(task())
    old = [begin(task("pause"), 1), begin(task("outer"), 2)]
    rollout.deploy("2")
    rollout.share({"2": 100})
    begin(task("pause"), 3)

    found = rollout.compare()

    assert (found["none"]["open_tasks"], found["2"]["open_tasks"]) == (2, 1)
    assert [each["task_id"] for each in found["none"]["oldest_open_tasks"]] == old


def test_a_subtask_is_costed_once_and_a_429_is_no_failure(cluster, client, rollout):
    agent = rollout.deploy("1")

    @cluster.agent("other").skill
    def between(hop: Hop):
        hop.delegate(task())

    @agent.skill
    def work(hop: Hop):
        if hop.attempt == 1:
            raise Throttled
        hop.add_usage(input_tokens=100, cost=0.5)
        hop.delegate(task())
        hop.delegate(task("between"))

    task_id = client.submit_task(Task(skill_id="work")).task_id

    done = rollout.compare()["1"]["performance"]
    assert (done["cost_per_task"], done["tokens_per_task"], done["success_rate"]) == (0.5, 100, 1)
    shown, full = (run("tasks", "show", task_id, *it, env=cluster.env) for it in ([], ["--full"]))
    assert "writer (version 1)" in shown.stdout and "Traceback" not in shown.stdout
    assert "Hop 1 was done after failing" in full.stdout and "Traceback" in full.stdout
