"""Steps: what a handler has finished is not run again."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from datetime import date

import pytest

from agent_reach import Fail, Hop, RetryLater, Task, current_hop
from tests.router.gateway.stage import status


@dataclass
class Profile:
    name: str
    founded: date


def kinds(client, record, *wanted):
    events = client.events(record.task_id)
    return [(each.type, each.data["name"]) for each in events if each.type in wanted]


def test_a_step_gives_the_same_typed_value_and_runs_once_in_any_order(cluster, client):
    runs, seen = Counter(), []

    def research(name) -> Profile:
        runs[name] += 1
        return Profile(name, date(2020, 1, runs[name]))

    @cluster.agent().skill
    def work(hop: Hop):
        names = ["a", "b"] if hop.attempt == 1 else ["new", "b", "a"]
        seen.append({name: hop.step(name, research, name) for name in names})
        assert hop.attempt > 1

    record = client.submit_task(Task(skill_id="work"))

    assert (record.state, runs) == ("succeeded", {"a": 1, "b": 1, "new": 1})
    assert seen[0]["a"] == seen[1]["a"] == Profile("a", date(2020, 1, 1))
    assert kinds(client, record, "step_replayed") == [
        ("step_replayed", "b"),
        ("step_replayed", "a"),
    ]


def test_steps_side_by_side_keep_their_own_results(cluster, client):
    async def slow(number, attempt) -> tuple[int, int]:
        await asyncio.sleep(0.02 * (3 - number))
        return number, attempt

    @cluster.agent().skill
    async def work(hop: Hop):
        found = await asyncio.gather(*(hop.astep(f"s{n}", slow, n, hop.attempt) for n in range(3)))
        assert hop.attempt > 1 and found[0] == (0, 1) and current_hop() is hop
        return found

    assert client.submit_task(Task(skill_id="work")).output == [[0, 1], [1, 1], [2, 1]]


def test_a_step_that_raises_is_not_kept_and_may_be_tried_again(cluster, client):
    tries = []

    def flaky():
        tries.append(1)
        return 1 / (len(tries) - 1)

    @cluster.agent().skill
    def work(hop: Hop):
        with pytest.raises(ZeroDivisionError):
            hop.step("s", flaky)
        return hop.step("s", flaky)

    assert client.submit_task(Task(skill_id="work")).output == 1


@pytest.mark.parametrize(
    ("handler", "code"),
    [
        (lambda hop: [hop.step("s", int) for _ in "12"], "step_name_reused"),
        (lambda hop: hop.step("s", lambda: object()), "invalid_step_result"),
        (lambda hop: hop.step("s", lambda: "text", returns=int), "invalid_step_result"),
    ],
)
def test_a_mistake_in_a_step_is_named_and_not_retried(cluster, client, handler, code):
    @cluster.agent().skill
    def work(hop: Hop):
        handler(hop)

    record = client.submit_task(Task(skill_id="work"))
    assert (record.error.code, len(record.attempts)) == (code, 1)


def test_a_retry_keeps_steps_and_a_fresh_one_is_the_way_past_a_changed_type(cluster, client):
    code = {"returns": str, "value": "x" * 5000}

    @cluster.agent().skill
    def work(hop: Hop):
        value = hop.step("s", lambda: code["value"], returns=code["returns"])
        if code["returns"] is str:
            raise Fail(value[:1])
        return value

    first = client.submit_task(Task(skill_id="work"))
    code["value"] = "y"
    second = client.retry(first.task_id)
    code.update(returns=int, value=7)
    third = client.retry(second.task_id)

    assert (second.error.detail, third.error.code) == ("x", "type_mismatch")
    assert "fresh=True" in third.error.detail
    assert client.retry(third.task_id, fresh=True).output == 7


def test_more_steps_than_a_page_are_all_replayed(cluster, client):
    @cluster.agent().skill
    async def work(hop: Hop):
        async def attempt():
            return hop.attempt

        found = await asyncio.gather(*(hop.astep(f"s{n}", attempt) for n in range(1100)))
        assert hop.attempt > 1
        return sum(found)

    assert client.submit_task(Task(skill_id="work")).output == 1100


@pytest.mark.parametrize(
    ("name", "state"), [("first", "succeeded"), ("renamed", "awaiting_approval")]
)
async def test_replaying_a_step_rejoins_the_calls_that_it_made(gateway, outside, name, state):
    system = await outside()
    api = await gateway(system.target())

    @api.cluster.agent().skill
    def work(hop: Hop):
        def create():
            return hop.reach("tickets", "create", {"n": 1}).data if hop.attempt == 1 else None

        hop.step("first" if hop.attempt == 1 else name, create)
        assert hop.attempt > 1
        hop.reach("tickets", "create", {"n": 2})

    assert (await api.tasks.run("work"))["state"] == state


async def test_a_failure_that_a_step_followed_is_replayed(gateway, outside):
    system = await outside(status(422), {})
    api = await gateway(system.target())

    @api.cluster.agent().skill
    def work(hop: Hop):
        call = hop.reach("tickets", "create", check=False)
        hop.step("fallback", int)
        assert hop.attempt > 1
        return call.effect

    assert ((await api.tasks.run("work"))["output"], len(system.seen)) == ("refused", 1)


async def test_the_timeline_shows_only_the_first_replays_of_a_step_or_a_call(gateway, outside):
    system = await outside()
    api = await gateway(system.target())

    @api.cluster.agent().skill
    async def work(hop: Hop):
        await hop.astep("s", int)
        await hop.areach("tickets", "create")
        if hop.attempt < 6:
            raise RetryLater(0)

    events = await api.tasks.events((await api.tasks.run("work"))["task_id"])
    for kinds in ({"step_run", "step_replayed"}, {"call"}):
        assert [each["attempt"] for each in events if each["type"] in kinds] == [1, 2, 3, 4]


@pytest.mark.settings({"limits": {"max_steps": 3}})
@pytest.mark.parametrize("one_more", [lambda hop: hop.step("c", int), lambda hop: hop.sleep(0)])
def test_a_hop_has_only_so_many_steps_and_waits_and_replays_are_not_counted(
    cluster, client, one_more
):
    reached = []

    @cluster.agent().skill
    def work(hop: Hop):
        hop.step("a", int), hop.sleep(0), hop.step("b", int)
        reached.append(hop.attempt)
        if hop.attempt == 1:
            raise RetryLater(0)
        one_more(hop)

    record = client.submit_task(Task(skill_id="work"))
    assert (record.state, reached) == ("failed", [1, 2])
    assert "limits.max_steps (3)" in record.error.detail


@pytest.mark.settings({"limits": {"max_events": 2}})
def test_a_timeline_that_attempts_have_filled_says_that_steps_are_left_out(cluster, client):
    @cluster.agent().skill
    def work(hop: Hop):
        if hop.attempt == 1:
            raise RetryLater(0)
        hop.step("a", int), hop.step("b", int)

    types = [each.type for each in client.stream(Task(skill_id="work"))]
    assert (types.count("truncated"), types.count("step_run")) == (1, 0)
