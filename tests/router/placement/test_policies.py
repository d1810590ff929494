"""Policies, affinity and zones."""

import sys
from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from agent_reach import AgentReachError, Task
from agent_reach.testing import Cluster
from agent_reach_hosting.protocol.snapshot import Score
from agent_reach_hosting.settings import Settings
from agent_reach_router.placement.place import place
from agent_reach_router.tasks import routing
from benchmarks.processes import ROOT, Deployment
from tests.docs.running import output_of
from tests.hosting.wire import register, route, send, skill
from tests.router.placement.fleets import fleet_of, instance
from tests.router.tasks.stage import Gate, ending, failed, handoff, rejected, story


def chosen(fleet, seed=0, **task):
    [request] = routing.for_new(Task(tags=["work"], **task), ("*",), Settings())
    return place(fleet, request, 0, Random(seed)).offer.instance_id


def priced(**costs):
    def at(name, cost):
        plain = instance(name, max_concurrency=1)
        skills = [replace(plain.manifest.skills[0], cost=cost)]
        return replace(plain, manifest=replace(plain.manifest, skills=skills))

    return fleet_of(*(at(name, cost) for name, cost in costs.items()))


SETBACKS = pytest.mark.parametrize(
    "setback",
    [
        lambda member: member.dispatched(0),
        lambda member: member.failed(0, unreachable=True),
        lambda member: setattr(member, "score", Score(0.4, 1)),
        lambda member: setattr(member, "score", Score(0.8, 0.5)),
    ],
    ids=["full", "ejected", "unhealthy", "failing"],
)


@SETBACKS
def test_cheapest_takes_the_cheapest_that_is_well_and_has_room(setback):
    fleet = priced(unpriced=None, dear=2, free=0, cheap=1)
    for name in ("free", "cheap", "dear"):
        assert {chosen(fleet, seed, policy="cheapest") for seed in range(8)} == {name}
        setback(fleet.members[name])
    assert chosen(fleet, policy="cheapest") == "unpriced"


def test_cheapest_takes_the_healthiest_when_none_is_healthy():
    fleet = priced(cheap=1, dear=2)
    fleet.members["cheap"].score, fleet.members["dear"].score = Score(0.1), Score(0.2)
    assert chosen(fleet, policy="cheapest") == "dear"


def test_routers_agree_on_a_key_and_only_a_leavers_keys_move():
    def homes(names, seed):
        fleet = fleet_of(*map(instance, names), scores={names[0]: Score(0.9)})
        return {key: chosen(fleet, seed, affinity_key=f"用户 {key}") for key in range(400)}

    before, after = homes("abcd", 1), homes("abc", 1)
    assert before == homes("dcba", 2)
    assert all(70 < count < 130 for count in Counter(before.values()).values())
    assert {home for key, home in before.items() if after[key] != home} == {"d"}


@SETBACKS
def test_affinity_yields_always_to_the_same_second_choice(setback):
    fleet = priced(**dict.fromkeys("abcdefghijklmnop"))
    home = chosen(fleet, affinity_key="k")
    setback(fleet.members[home])
    [second] = {chosen(fleet, seed, affinity_key="k") for seed in range(8)}
    assert second != home


def test_affinity_chooses_among_those_that_the_policy_finds_equal():
    fleet = priced(a=1, b=1, dear=2)
    for key in "klmnop":
        homes = {chosen(fleet, seed, policy="cheapest", affinity_key=key) for seed in range(8)}
        assert homes in ({"a"}, {"b"})


seen = []


def last_by_name(task, candidates):
    seen.append((task, candidates))
    yield max(candidates, key=lambda each: each.agent_id)


def nobody(task, candidates):
    return []


def raises(task, candidates):
    raise RuntimeError("no luck")


def exits(task, candidates):
    sys.exit("no luck")


def forgets_to_return(task, candidates):
    candidates.sort(key=id)


def invents(task, candidates):
    return [replace(candidates[0], instance_id="elsewhere")]


def raises_once_queued(task, candidates):
    seen.append(task)
    return raises(task, candidates) if len(seen) > 1 else candidates


async def is_async(task, candidates):
    return candidates


OWN = last_by_name, nobody, raises, exits, forgets_to_return, invents, raises_once_queued
with_policies = pytest.mark.settings(
    {"router": {"policies": {each.__name__: f"{__name__}:{each.__name__}" for each in OWN}}}
)


@pytest.fixture(autouse=True)
def _nothing_seen():
    seen.clear()


@with_policies
async def test_a_policy_sees_each_hop_and_only_what_may_run_it(cluster, api, agents):
    inside = {"runtime": {"zone": "inside"}}
    await agents.add("first", handoff("last", 7, {"current_state": "half"}, intent="end"), **inside)
    for name in "ab":
        await agents.add("last", agent_id=name, **inside)
    await agents.add("last", agent_id="outside")
    await agents.add("last", agent_id="unfit", input_schema={"type": "string"}, **inside)
    send(cluster.router_url, "GET", "/v1/candidates")  # brings the router up to date
    record = await api.run("first", policy="last_by_name", zone="inside")
    task, candidates = seen[-1]
    assert (task.tags, task.payload, task.context["current_state"]) == (["last"], 7, "half")
    assert task.intent == "end"
    assert {(each.agent_id, each.zone) for each in candidates} == {("a", "inside"), ("b", "inside")}
    started = (await api.events(record["task_id"], "attempt_started"))[-1]["data"]
    assert (started["agent_id"], started["policy"]) == ("b", "last_by_name")


@with_policies
async def test_a_policy_that_leaves_nobody_is_named_as_the_reason(api, agents):
    await agents.add("work")
    record = await api.run("work", policy="nobody")
    assert (record["state"], [each["code"] for each in record["reasons"]]) == (
        "unrouted",
        ["policy"],
    )


@with_policies
async def test_a_faulty_policy_fails_its_task_and_no_other(cluster, api, agents):
    agent = await agents.add("work")
    for name in ("raises", "exits", "forgets_to_return", "invents"):
        record = await api.run("work", policy=name)
        assert ending(record) == ("failed", "policy_failed")
        assert name in record["error"]["detail"]
    reply = send(cluster.router_url, "POST", "/v1/route", {"tags": ["work"], "policy": "raises"})
    assert reply.problem == (500, "policy_failed")
    assert "RuntimeError: no luck" in reply.json["detail"]
    assert ((await api.run("work"))["state"], len(agent.requests)) == ("succeeded", 1)


@with_policies
async def test_a_policy_that_raises_in_the_queue_spares_its_neighbours(api, agents):
    gate = Gate()
    await agents.add("work", gate, runtime={"max_concurrency": 1})
    ids = [await api.start("work", policy=p) for p in ("health", "raises_once_queued", "health")]
    gate.set()
    states = [(await api.final(each))["state"] for each in ids]
    assert states == ["succeeded", "failed", "succeeded"]


def test_an_unknown_policy_is_refused_with_the_nearest_name(cluster):
    reply = send(cluster.router_url, "POST", "/v1/tasks", {"tags": ["a"], "policy": "Cheap"})
    assert (reply.problem, reply.pointers) == ((422, "unknown_policy"), ["/policy"])
    assert "'cheapest'" in reply.json["detail"]


@pytest.mark.parametrize(
    ("name", "reference", "words"),
    [
        ("mine", "no_such_module:f", "No module named 'no_such_module'"),
        ("mine", f"{__name__}:is_async", "must be a plain function"),
        ("mine", "./mine.py", "expected module:function"),
        ("cheapest", f"{__name__}:nobody", "is built in"),
    ],
)
def test_a_mistake_in_the_settings_stops_the_start(name, reference, words):
    with pytest.raises(AgentReachError, match=words):
        Cluster({"router": {"policies": {name: reference}}}).__enter__()


def test_an_installed_package_adds_a_policy_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("def b(task, cs): return [c for c in cs if c.agent_id > 'a']")
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[agent_reach.policies]\nonly_b = mine:b\nbad = no:f\n")
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path), *sys.path]))
    with Deployment() as site:
        for name in "ab":
            register(site, name, skill())
        assert {route(site, tags=["work"], policy="only_b")["agent_id"] for _ in range(9)} == {"b"}


def test_the_example_adds_a_policy_in_under_20_lines():
    example = ROOT / "examples" / "policy.py"
    assert len(example.read_text().splitlines()) < 20
    assert output_of([sys.executable, example]) == "A budget of 10 buys: medium\n"


@pytest.mark.parametrize(
    ("answer", "task"),
    [
        (failed(), {"fallback_tags": ["other"]}),
        (rejected(tags=["other"]), {}),
        (rejected(intent="other"), {}),
        (handoff("unknown", fallback_tags=["other"]), {}),
        (handoff("unknown", intent="other"), {}),
    ],
)
async def test_no_fallback_suggestion_or_handoff_leaves_the_zone(api, agents, answer, task):
    await agents.add("first", answer, runtime={"zone": "inside"})
    outside = await agents.add("other", runtime={"zone": "outside"})
    assert (await api.run("first", zone="inside", **task))["state"] != "succeeded"
    assert outside.requests == []
    assert story(await api.run("first", **task))[-1] == ("other", "done")


async def test_neither_a_person_nor_a_retry_takes_a_task_out_of_its_zone(api, agents):
    outside = await agents.add("other")
    held = await api.run("first", zone="inside", on_unrouted="needs_human")
    await api.decide(held, "resolve", tags=["other"])
    held = await api.reaches(held["task_id"], "needs_human")
    await api.act(held["task_id"], "cancel")
    retried = await api.act(held["task_id"], "retry")
    assert [each["code"] for each in retried["reasons"]] == ["wrong_zone"]
    assert outside.requests == []


async def test_a_takeover_sends_nothing_to_an_instance_that_has_left_the_zone(
    cluster, router, agents
):
    agent = await agents.add("work", Gate(), runtime={"zone": "inside"})
    async with router() as first:
        task_id = await first.start("work", zone="inside")
        await agent.request()
    endpoint = str(agent.server.make_url("/"))
    register(cluster, "work", instance_id=agent.instance_id, endpoint=endpoint, zone="outside")
    async with router() as second:
        assert ending(await second.final(task_id)) == ("unrouted", "unrouted")
    assert len(agent.requests) == 1
