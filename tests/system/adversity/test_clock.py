"""The wall clock jumps, for both services at once."""

from agent_reach import Task
from tests.hosting.wire import answering

DAY = 86400


def test_a_jump_forwards_ends_what_it_takes_past_a_deadline_and_expires_no_agent(deploy):
    site = deploy()
    brief, lasting = (site.in_mid_handler(timeout_sec=each) for each in (600, 3 * DAY))
    task = Task(skill_id="gated", context={"approval_required": True})
    held = site.client.submit_task(task).task_id
    instances = [each["instance_id"] for each in site.instances()]

    site.set_clock(2 * DAY)

    assert site.client.wait(held, 30).state == "timed_out"
    site.starts[brief][0].progress("still here")
    assert site.client.wait(brief, 30).state == "timed_out"  # at its first sign of life
    site.check_well(lasting)
    assert [each["instance_id"] for each in site.instances()] == instances


def test_a_jump_backwards_loses_nothing(deploy):
    site = deploy()
    running = site.in_mid_handler()

    site.set_clock(-DAY)

    site.check_well(running)
    assert site.client.get_task(running).attempts[0].duration_ms == 0
    assert len(site.client.list_tasks()) == 2


def test_a_jump_backwards_prolongs_neither_a_rate_limit_nor_a_dead_routers_lease(deploy):
    with answering({}) as (url, _):
        target = {"id": "desk", "base_url": url, "rate_limit": "1/hour"}
        site = deploy(targets=[target], router={"lease_sec": 1})
        running = site.in_mid_handler()
        assert site.ask("POST", "/reach/desk", {}).status == 200
        site.router.kill()

        site.set_clock(-DAY)
        site.router.start()

        assert [site.ask("POST", "/reach/desk", {}).status for _ in range(2)] == [200, 429]
        site.check_well(running)
