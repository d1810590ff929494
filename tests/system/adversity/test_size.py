"""Too large, and too many."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import oversized
from benchmarks.sizes import DIRECTIONS, Stage


@pytest.fixture(scope="module")
def capped():
    with Stage() as stage:
        stage.cap_memory()
        yield stage


@pytest.mark.parametrize("name", DIRECTIONS)
def test_each_job_of_the_benchmark_is_done_under_a_memory_cap(capped, name):
    job, size, _ = DIRECTIONS[name]

    job(capped, min(size, 20))  # it checks its own result


@pytest.mark.parametrize("name", oversized.CASES)
def test_what_is_past_a_limit_is_refused_under_a_memory_cap(capped, name):
    send, expected = oversized.CASES[name]

    assert send(capped) == expected
    assert capped.succeed(skill_id="echo", payload={"rows": []}).output == []


def test_an_overloaded_router_refuses_by_name_and_does_all_that_it_accepted(deploy):
    site = deploy(limits={"max_queued_tasks": 20})
    task_ids = [f"task-{number}" for number in range(200)]

    with ThreadPoolExecutor(32) as callers:
        replies = dict(zip(task_ids, callers.map(site.offer, task_ids), strict=True))

    accepted = [task_id for task_id, reply in replies.items() if reply.status == 202]
    refusals = [reply for reply in replies.values() if reply.status != 202]
    assert {(*each.problem, each.headers["Retry-After"]) for each in refusals} == {
        (429, "queue_full", "1")
    }
    assert len(accepted) == 20 + site.instances()[0]["runtime"]["max_concurrency"]
    assert {each.task_id for each in site.client.list_tasks(limit=200)} == set(accepted)
    site.check_well(*accepted)
