"""A router is killed, frozen or stopped with work in its hands."""

import pytest

from agent_reach import Client, Task
from benchmarks.processes import wait_until


def kinds(client, task_id):
    return [event.type for event in client.events(task_id)]


def test_tasks_in_mid_handler_outlive_a_killed_router_and_no_handler_starts_twice(deploy):
    site = deploy()
    site.agents(link="link", http="http")
    futures = site.in_mid_handler("slow", 100)

    site.router.kill()
    site.router.start()
    for record in site.client.list_tasks(limit=100):
        wait_until(lambda task_id=record.task_id: "taken_over" in kinds(site.client, task_id))
    site.open_gate()

    records = [future.result(60) for future in futures]
    assert {(record.state, len(record.attempts)) for record in records} == {("succeeded", 1)}
    assert {record.output for record in records} == {"link", "http"}
    assert site.starts.counts() == {f"{each.task_id} {each.output}": 1 for each in records}


def test_answers_made_while_no_router_was_there_are_collected_and_not_made_again(deploy):
    site = deploy()
    site.agents(link="link", http="http")
    futures = site.in_mid_handler("slow", 100)
    events = site.client.stream(site.client.list_tasks(limit=1)[0].task_id)
    first = next(events)

    site.router.kill()
    site.open_gate()
    site.router.start()

    records = [future.result(60) for future in futures]
    assert {record.output for record in records} == {"link", "http"}
    assert site.starts.counts() == {f"{each.task_id} {each.output}": 1 for each in records}
    assert [first, *events] == site.client.events(site.client.list_tasks(limit=1)[0].task_id)


@pytest.mark.long
def test_takeover_fetches_an_at_most_once_result_over_a_link_and_otherwise_asks_a_person(deploy):
    site = deploy(routers=2)
    _, _, doomed = site.agents(link="link", http="http", doomed="link")
    site.in_mid_handler("once", 30)

    site.router.kill()
    doomed.kill()
    site.open_gate()

    starts, outcomes = site.starts.counts(), set()
    for task_id, name in map(str.split, starts):
        record = site.client.submit_task(Task(task_id=task_id, skill_id="once"))
        outcomes.add((name, record.state))
    assert outcomes == {("link", "succeeded"), ("http", "needs_human"), ("doomed", "needs_human")}
    assert site.starts.counts() == starts


@pytest.mark.long
def test_a_router_frozen_past_its_lease_cannot_overwrite_its_successor(deploy):
    site = deploy(routers=2, lease_sec=2)
    [first] = site.agents(first="link")
    [future] = site.in_mid_handler("slow", 1)
    site.agents(second="link")
    successor = Client(site.router_urls[1])
    [task_id] = [record.task_id for record in successor.list_tasks()]

    site.freeze_between_commits(site.router)
    site.open_gate("first")
    assert first.terminate() == 0  # its answer now waits in the frozen router's socket
    site.open_gate()
    record, timeline = successor.wait(task_id, 60), successor.events(task_id)
    site.router.thaw()

    assert future.result(60) == record
    assert site.router.terminate() == 0  # so it has done all that it was going to
    assert (successor.get_task(task_id), successor.events(task_id)) == (record, timeline)
    assert record.state == "succeeded"
    assert "taken_over" in kinds(successor, task_id)


@pytest.mark.long
def test_stopping_a_router_under_load_loses_nothing(deploy):
    site = deploy(routers=2, stop_timeout_sec=0.3)
    site.agents(link="link", http="http")
    too_slow = site.in_mid_handler("slow", 10)

    with site.steady_load() as records:
        assert site.router.terminate() == 0
    site.open_gate()

    records += [future.result(60) for future in too_slow]
    assert {record.state for record in records} == {"succeeded"}
    assert site.starts.counts() == {f"{each.task_id} {each.output}": 1 for each in records}
