"""A handler that remembers and waits, while everything under it is killed and its code changes."""

import pytest

from agent_reach import Task
from benchmarks.processes import wait_until
from tests.system.crashes.onboarding_agent import POINTS


@pytest.mark.timeout(300)  # many starts of Python, on a machine that may be loaded
@pytest.mark.long
def test_it_finishes_and_no_finished_step_runs_again_wherever_every_process_is_killed(deploy):
    site = deploy(max_attempts=100, retry_backoff_sec=0)
    client, services = site.client, [site.registry, site.router]

    def release(number):
        return site.python("-m", "tests.system.crashes.onboarding_agent", number, site.dir)

    def events(kind):
        return [each.data for each in client.events("acme") if each.type == kind]

    def is_at(point):
        record = client.get_task("acme")
        assert not record.finished_at, "\n".join(map(str, client.events("acme")))
        assert agent.popen.poll() is None, agent.log
        match point:
            case "in aask":
                return record.state == "awaiting_input"
            case "in areceive":
                return record.state == "waiting" and record.attempts[-1].status == "suspended"
            case "in asleep":
                return any(each["kind"] == "timer" for each in events("wait_started"))
        return f"stopped {POINTS.index(point)} {point}" in site.starts.counts()

    task = Task(task_id="acme", tags=["onboard"], payload={"company": "Acme"}, on_unrouted="wait")
    client.submit_task(task, wait=0)
    agent = release(0)
    for number, point in enumerate(POINTS):
        if point == "after aask":
            client.answer("acme", client.get_task("acme").hold.hold_id, "team")
        elif point == "after areceive":
            client.signal("acme", "signed", {"by": "kim"})
        wait_until(lambda: is_at(point), timeout=60, every=0.1)  # noqa: B023 (awaited)
        for process in (agent, *services):
            process.kill()
        for process in services:
            process.start(wait=False)
        site.registry.wait_until_ready()  # an agent that finds none as it starts gives up
        agent = release(number + 1)
        site.router.wait_until_ready()

    done = client.wait("acme", timeout=60)

    profile = {"company": "Acme", "seats": 40}
    assert done.output == {"profile": profile, "plan": "team", "signed": {"by": "kim"}}
    runs = {line: times for line, times in site.starts.counts().items() if "stopped" not in line}
    added = [f"added in {number}" for number in range(len(POINTS) + 1)]
    # The first release was killed between running the example's own step and committing it.
    assert runs == dict.fromkeys([*added, "profile in 0", "profile in 1"], 1)
    assert sorted(each["name"] for each in events("step_run")) == [*added, "profile"]
    # It asked once, and no restart has put off the end of a wait.
    waits = events("wait_started")
    assert [each["kind"] for each in waits].count("input") == 1
    assert len({(each["kind"], each["until"]) for each in waits}) == 3
    assert "Traceback" not in site.router.log
