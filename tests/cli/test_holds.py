"""Several holds at once, in one task and below it."""

import shlex

import pytest

from agent_reach import Hop, Task
from benchmarks.processes import wait_until

STEPS = [
    {"id": "left", "tags": ["echo"], "approval_required": True},
    {"id": "right", "tags": ["echo"], "approval_required": True},
    {"id": "wire", "call": {"target": "bank", "action": "wire"}},
    {"id": "odd", "tags": ["refuse"]},
]
pytestmark = pytest.mark.settings({"flows": [{"id": "wide", "steps": STEPS}]})


def held(client, task, count):
    client.submit_task(task, wait=0)
    wait_until(lambda: len(client.get_task(task.task_id).holds) == count)
    return client.get_task(task.task_id).holds


def commands(shown, *verbs):
    starts = tuple(f"  agent-reach {verb} " for verb in verbs)
    lines = shown.replace("\\\n", "").splitlines()
    return [shlex.split(each)[1:] for each in lines if each.startswith(starts)]


@pytest.mark.parametrize("view", [["inbox"], ["tasks", "show", "t"]])
def test_every_hold_is_shown_once_with_a_command_that_decides_it(cli, client, worker, view):
    holds = held(client, Task(task_id="t", flow="wide", payload={}), 4)
    assert "3 to approve, 1 to resolve" in cli("inbox").stdout
    assert len(cli.json("inbox")["call_approvals"]) == 1

    offered = commands(cli(*view).stdout, "approve", "resolve")

    assert sorted(each[2] for each in offered) == sorted(each.hold_id for each in holds)
    for each in reversed(offered):
        cli(*each, *(["--output", "1"] if each[0] == "resolve" else []))
    wait_until(lambda: client.get_task("t").state == "succeeded")


def test_among_several_holds_none_is_guessed(cli, client, worker):
    holds = held(client, Task(task_id="t", flow="wide", payload={}), 4)
    [human] = (each for each in holds if each.kind == "human")

    asked = cli("approve", "t", code=2).stderr

    assert [each.hold_id in asked for each in holds] == [each != human for each in holds]
    assert "use `resolve`" in cli("approve", "t", human.hold_id, code=4).stderr
    assert client.get_task("t").holds == holds


def test_a_root_names_and_decides_the_hold_below_it(cli, client, worker):
    @worker.skill
    def boss(hop: Hop) -> None:
        hop.delegate(Task(tags=["pay"], payload=1))

    [hold] = held(client, Task(task_id="t", tags=["boss"]), 1)
    assert len(commands(cli("inbox").stdout, "approve")) == 1

    shown = cli("tasks", "show", "t").stdout

    assert hold.task_id in shown.partition("On hold")[2]
    cli(*commands(shown, "approve")[0])
    wait_until(lambda: client.get_task("t").state == "succeeded")
