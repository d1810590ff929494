"""The clock is driven by hand: these routers' schedulers tick only when they are told to."""

import asyncio
from datetime import datetime
from itertools import pairwise, takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict, replace

from agent_reach.testing import Cluster
from agent_reach_hosting.settings.schedules import Schedule
from agent_reach_router.journal.firings import KEPT
from agent_reach_router.schedules import Scheduler, due_between
from tests.router.gateway.stage import Calls
from tests.router.tasks.stage import Gate, PlainAgents, echo, identities, until

HOUR = 3600


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.fixture
def site(exits, http, journal_url, tmp_path, monkeypatch):
    """Starts routers with the schedule `s`. Gives the API, with `tick` and the `agent`."""
    tick, schedulers = Scheduler.tick, {}

    async def stand_by(scheduler, now):
        schedulers[scheduler] = asyncio.get_running_loop()
        return HOUR

    monkeypatch.setattr(Scheduler, "tick", stand_by)

    async def start(cron, answer=echo, routers=1, **options):
        schedules = [{"id": "s", "cron": cron, "task": {"tags": ["work"]}, **options}]
        settings = {"data_dir": str(tmp_path), "schedules": schedules}
        own = {"journal": journal_url}
        first = await exits.enter_async_context(Cluster(settings | {"router": own}))
        for _ in range(routers - 1):
            own = {"journal": journal_url, "registry_urls": [first.registry_url]}
            await exits.enter_async_context(Cluster(settings | {"router": own}))
        await until(lambda: len(schedulers) == routers)
        api, agents = Calls(http, first.router_url), PlainAgents(http, first.registry_url)
        exits.push_async_callback(agents.close)
        api.agent = await agents.add("work", answer)

        async def tick_all(*times):
            for now in times:
                ticks = (
                    asyncio.run_coroutine_threadsafe(tick(each, now), loop)
                    for each, loop in schedulers.items()
                )
                await asyncio.gather(*map(asyncio.wrap_future, ticks))

        async def firings():
            [schedule] = (await api.send("GET", "/v1/schedules"))["items"]
            return [(each["due_at"][5:16], each["outcome"]) for each in schedule["firings"][::-1]]

        api.tick, api.firings, api.schedulers = tick_all, firings, list(schedulers)
        return api

    return start


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (
            "2036-03-29T00:00Z",
            ["03-29T01:30", "03-30T01:00", "03-31T00:30"],
        ),  # no 02:30 on the 30th
        ("2036-10-25T00:00Z", ["10-25T00:30", "10-26T00:30", "10-27T01:30"]),  # two on the 26th
    ],
)
async def test_three_routers_fire_once_a_night_across_a_change_of_clocks(site, start, expected):
    api = await site("30 2 * * *", routers=3, timezone="Europe/Berlin", overlap="allow")

    await api.tick(*(at(start) + half * HOUR / 2 for half in range(3 * 48)))

    due = [f"2036-{each}:00Z" for each in expected]
    assert await api.firings() == [(each, "fired") for each in expected]
    assert await api.tasks.ids(schedule_id="s") == [f"schedule:s:{each}" for each in due[::-1]]
    await api.agent.request(3)
    assert sorted(each["context"]["scheduled_at"] for each in api.agent.requests) == due


@pytest.mark.parametrize(("misfire", "third"), [("run_once", "fired"), ("skip", "missed")])
async def test_an_outage_leaves_a_record_of_each_firing_it_cost(site, misfire, third):
    api = await site("0 * * * *", routers=2, misfire=misfire, overlap="allow")

    await api.tick(*map(at, ["2036-01-01T00:30Z", "2036-01-01T03:30Z", "2036-01-01T04:00:02Z"]))

    outcomes = ["missed", "missed", third, "fired"]
    assert await api.firings() == [(f"01-01T0{n}:00", each) for n, each in enumerate(outcomes, 1)]


async def test_a_firing_is_skipped_while_the_last_one_runs(site):
    gate = Gate()
    api = await site("0 * * * *", gate, routers=2)
    start = at("2036-01-01T00:30Z")

    await api.tick(start, start + HOUR, start + 2 * HOUR)
    gate.set()
    await api.tasks.final("schedule:s:2036-01-01T01:00:00Z")
    await api.tick(start + 3 * HOUR)

    assert [outcome for _, outcome in await api.firings()] == ["fired", "skipped", "fired"]


async def test_a_clock_that_goes_back_repeats_nothing_and_stalls_nothing(site):
    api = await site("0 * * * *", overlap="allow")
    start = at("2036-01-01T00:30Z")

    await api.tick(start, start + HOUR, start + 10, start + HOUR)
    await api.tick(start + 1000 * HOUR)
    assert len(await api.firings()) == KEPT
    await api.tick(start + HOUR, start + 2 * HOUR)

    assert len(await api.tasks.ids(schedule_id="s")) == 3
    assert await api.firings() == [("01-01T02:00", "fired")]


async def test_a_schedule_fires_by_itself_as_its_identity_and_by_hand(gateway):
    task = {"tags": ["work"], "payload": {"n": 1}}
    schedules = [
        {"id": "often", "cron": "* * * * * *", "task": task, "run_as": "night"},
        {"id": "off", "cron": "* * * * * *", "task": task, "enabled": False},
    ]
    everyone = identities(night={}, work={}, boss={"roles": ["operator"]})
    api = await gateway(schedules=schedules, agents=everyone)
    agent, boss = await api.agents.add("work"), api.as_("boss")

    task_id = (await agent.request())["task_id"]
    assert (await api.tasks.as_("night").final(task_id))["schedule_id"] == "often"
    by_hand = await boss.send("POST", "/v1/schedules/off/run")
    assert (by_hand["state"], by_hand["identity_id"]) == ("succeeded", "scheduler")

    off, _ = (await boss.send("GET", "/v1/schedules"))["items"]
    assert (off["next_at"], off["firings"]) == (None, [off["last"]])
    assert (off["last"]["task_id"], off["last"]["state"]) == (by_hand["task_id"], "succeeded")
    assert (await boss.send("POST", "/v1/schedules/x/run")).problem == (404, "unknown_schedule")
    assert (await api.as_("night").send("POST", "/v1/schedules/off/run")).status == 403
    squatter = {"task_id": "schedule:often:2036-01-01T00:00:00Z", **task}
    assert await api.tasks.as_("work").refusal("POST", "", squatter) == (422, "invalid_request")


@given(
    cron=st.sampled_from(
        ["30 2 * * *", "*/20 * * * *", "0,30 1-3 * * *", "0 0 * * 1", "5 * * * *"]
    ),
    zone=st.sampled_from(["UTC", "Europe/Berlin", "America/New_York", "Australia/Lord_Howe"]),
    day=st.sampled_from(["03-08", "03-29", "04-05", "10-04", "10-25", "11-01"]),
    looks=st.lists(st.floats(0, 3 * 24 * HOUR), min_size=1, max_size=6),
)
def test_the_due_times_do_not_depend_on_when_a_router_looks(cron, zone, day, looks):
    schedule, start = Schedule("s", cron, {"tags": ["a"]}, zone), at(f"2036-{day}T00:00Z")
    edges = [start, *sorted(start + each for each in looks)]
    naive = list(takewhile(lambda due: due <= edges[-1], schedule.due_after(start)))

    for after, now in pairwise(edges):
        assert due_between(schedule, after, now) == [t for t in naive if after < t <= now][-KEPT:]


def reload(api, **changes):
    """As a reload does, on the first router."""
    config = api.schedulers[0]._config
    schedules = tuple(Schedule(**asdict(each) | changes) for each in config.current.schedules)
    config.current = replace(config.current, schedules=schedules)


async def test_a_new_time_does_not_overlap_a_firing_at_the_old_one(site):
    api = await site("0 * * * *", Gate())
    start = at("2036-01-01T00:20Z")
    await api.tick(start, start + HOUR)

    reload(api, cron="30 * * * *")
    await api.tick(start + HOUR, start + 2 * HOUR)

    assert await api.firings() == [("01-01T01:00", "fired"), ("01-01T01:30", "skipped")]


async def test_a_firing_by_hand_does_not_hide_a_long_one_however_long(site):
    answers = [echo, Gate()]
    api = await site("0 * * * *", lambda request: answers.pop()(request))
    start = at("2036-01-01T00:30Z")
    await api.tick(start, start + HOUR)
    await api.agent.request()

    assert (await api.send("POST", "/v1/schedules/s/run"))["state"] == "succeeded"
    await api.tick(start + 200 * HOUR, start + 201 * HOUR)

    assert [outcome for _, outcome in await api.firings()][-2:] == ["skipped"] * 2


async def test_one_that_was_off_and_fired_by_hand_has_missed_nothing_when_it_comes_on(site):
    api = await site("0 * * * *", enabled=False)
    await api.tick(at("2036-01-01T00:30Z"))
    await api.send("POST", "/v1/schedules/s/run")

    reload(api, enabled=True)
    await api.tick(at("2036-01-01T00:30Z"))

    assert len(await api.firings()) == 1


async def test_a_router_that_starts_with_an_older_file_costs_no_firing(site):
    api = await site("0 * * * *", routers=2)
    start = at("2036-01-01T00:30Z")
    await api.tick(start)

    reload(api, cron="0 0 1 6 *")
    await api.tick(start + 1, start + HOUR)

    assert await api.firings() == [("01-01T01:00", "fired")]


async def test_a_half_written_file_costs_no_firing_and_no_history(site):
    api = await site("0 * * * *")
    start, [config] = at("2036-01-01T00:30Z"), [each._config for each in api.schedulers]
    await api.tick(start, start + HOUR)
    await api.tasks.final("schedule:s:2036-01-01T01:00:00Z")

    whole, cut_at = config.current, start + 1.5 * HOUR - 30
    for settings, now in ((replace(whole, schedules=()), cut_at), (whole, cut_at + 60)):
        config.omissions.note(settings, now)
        config.current = settings
        await api.tick(now)

    assert await api.firings() == [("01-01T01:00", "fired"), ("01-01T02:00", "fired")]
