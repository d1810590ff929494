"""What an intent decides, and what it does not."""

import asyncio
import threading
import time

import pytest

from agent_reach.testing import Cluster
from agent_reach_router.placement.intent.lexical import Lexical
from agent_reach_router.registry_watcher import RegistryWatcher
from tests.hosting.wire import register, route, send, skill
from tests.router.tasks.stage import Gate, handoff, identities, rejected, story, until

MONEY, PARCEL = "Give the money back for an order", "Say where the parcel of an order is"
REFUND = skill("refund", description=MONEY, tags=["shop"], input_schema={"type": "object"})
TRACK = skill("track", description=PARCEL, tags=["shop"])
ABOUT_MONEY = "give me the money back for my order"


def intent_settings(**intent):
    return pytest.mark.settings({"router": {"intent": intent}})


def outcome(decision):
    return decision["skill_id"], decision["matched_by"]


def why_not(decision):
    assert decision["state"] == "unrouted"
    return [(each["code"], each["skill_id"]) for each in decision["reasons"]]


@pytest.fixture(scope="module")
def shop():
    with Cluster() as cluster:
        register(cluster, "clerk", REFUND, TRACK)
        register(cluster, "porter", skill("greet"), zone="inside")
        yield cluster


@pytest.mark.parametrize("tags", [[], ["shop"], ["unknown"]])
def test_an_intent_stands_in_for_tags_or_breaks_their_tie(shop, tags):
    for intent, skill_id in (("I want my MONEY back", "refund"), ("where’s my parcel?", "track")):
        assert outcome(route(shop, intent=intent, tags=tags)) == (skill_id, "lexical")


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ({"tags": ["track"]}, ("track", "tags")),
        ({"skill_id": "track"}, ("track", "skill_id")),
        ({"skill_id": "unknown"}, (None, None)),
        ({"tags": ["shop"], "payload": "no object"}, ("track", "tags")),
        ({"tags": ["track"], "zone": "inside"}, (None, None)),
    ],
)
def test_an_intent_has_no_say_against_tags_or_a_skill_id(shop, task, expected):
    assert outcome(route(shop, intent=ABOUT_MONEY, **task)) == expected


def test_a_hint_too_faint_to_stand_in_for_tags_still_breaks_their_tie(shop):
    intent = "a neighbour tells me that two parcels went missing during yesterday's storm"
    assert route(shop, intent=intent)["state"] == "unrouted"
    assert outcome(route(shop, intent=intent, tags=["shop"])) == ("track", "lexical")


def test_the_tags_stand_when_the_intent_is_about_something_else(shop):
    decisions = {outcome(route(shop, tags=["shop"], intent="be quick")) for _ in range(30)}
    assert decisions == {("refund", "tags"), ("track", "tags")}


@pytest.mark.parametrize("intent", ["juggle a pineapple", " ", "?!", "\0", "🍍" * 100_000], ids=len)
def test_below_the_threshold_the_nearest_are_named_with_their_scores(shop, intent):
    decision = route(shop, intent=intent)
    scores = [each["score"] for each in decision["reasons"]]
    assert sorted(why_not(decision)) == [
        ("below_threshold", name) for name in ("greet", "refund", "track")
    ]
    assert scores == sorted(scores, reverse=True)


def test_fallback_tags_come_after_the_intent(shop):
    chosen = [route(shop, intent=each, fallback_tags=["greet"]) for each in (ABOUT_MONEY, "xyz")]
    assert list(map(outcome, chosen)) == [("refund", "lexical"), ("greet", "fallback_tags")]


def test_a_lesser_match_does_not_step_in_for_one_that_refuses_the_payload(shop):
    intent = f"{ABOUT_MONEY} of a parcel"
    assert why_not(route(shop, intent=intent, payload=7)) == [("schema_mismatch", "refund")]


def test_an_intent_stays_in_its_zone(shop):
    reasons = why_not(route(shop, intent=MONEY, zone="inside"))
    assert (reasons[0], reasons[-1]) == (("wrong_zone", "refund"), ("below_threshold", "greet"))


@pytest.mark.settings({"agents": identities(clerk={}, guest={"may_use": ["greet"]})})
def test_an_intent_neither_reaches_nor_names_a_skill_that_is_not_permitted(cluster):
    register(cluster, "clerk", REFUND, skill("greet"), token="clerk")
    reasons = why_not(route(cluster, "guest", intent=MONEY))
    assert reasons == [("not_permitted", None), ("below_threshold", "greet")]


@intent_settings(threshold=0)
def test_a_threshold_of_zero_takes_the_best_that_fits(cluster):
    assert why_not(route(cluster, intent="anything")) == [("no_match", None)]
    register(cluster, "clerk", REFUND, TRACK)
    assert route(cluster, intent="xyz")["state"] == "routed"
    assert route(cluster, intent=MONEY, payload=7)["skill_id"] == "track"


@intent_settings(matcher="none")
def test_matching_can_be_switched_off(cluster):
    register(cluster, "clerk", REFUND, TRACK)
    assert why_not(route(cluster, intent=MONEY)) == [("no_match", None)]
    assert route(cluster, intent=MONEY, tags=["shop"])["matched_by"] == "tags"


def test_a_skill_is_matched_by_what_it_says_now(cluster):
    for description, state in ((PARCEL, "unrouted"), (MONEY, "routed"), (PARCEL, "unrouted")):
        register(cluster, "clerk", skill(description=description), instance_id="one")
        assert route(cluster, intent="money back")["state"] == state


def test_skills_that_share_an_id_are_told_apart_and_twins_share_the_work(cluster):
    for name, description in (("a", MONEY), ("b", MONEY), ("c", PARCEL)):
        register(cluster, name, skill("run", description=description), tags=[name])
    assert {route(cluster, intent=ABOUT_MONEY)["agent_id"] for _ in range(30)} == {"a", "b"}


def test_a_policy_chooses_among_versions_of_the_skill(cluster):
    register(cluster, "dear", skill("refund", description=MONEY, cost=9))
    register(cluster, "cheap", skill("refund", description=f"{MONEY} too", cost=1))
    assert route(cluster, intent=MONEY)["agent_id"] == "dear"
    assert route(cluster, intent=MONEY, policy="cheapest")["agent_id"] == "cheap"


async def test_a_handoff_may_give_only_an_intent_and_the_timeline_says_how_it_matched(api, agents):
    await agents.add("desk", handoff("", tags=[], intent=ABOUT_MONEY))
    await agents.add("refund", description=MONEY)
    record = await api.run("desk")
    started = [each["data"] for each in await api.events(record["task_id"], "attempt_started")]
    assert list(map(outcome, started)) == [("desk", "tags"), ("refund", "lexical")]
    assert list(map(outcome, record["attempts"])) == list(map(outcome, started))
    assert 0.5 < started[1]["score"] < 1


async def test_after_a_rejection_the_next_best_gets_the_hop(api, agents):
    await agents.add("refund", rejected(), description=MONEY)
    await agents.add("cashier", description="Pay money back")
    record = await api.run(intent=ABOUT_MONEY)
    assert story(record) == [("refund", "rejected"), ("cashier", "done")]


async def test_a_person_may_be_asked_when_nothing_matches(api, agents):
    await agents.add("refund", description=MONEY)
    held = await api.run(intent="xyz", on_unrouted="needs_human")
    assert (held["state"], held["reasons"][0]["code"]) == ("needs_human", "below_threshold")
    await api.decide(held, "resolve", tags=["refund"])
    assert (await api.final(held["task_id"]))["state"] == "succeeded"


async def test_an_approval_holds_for_its_skill_though_a_better_match_arrives(api, agents):
    await agents.add("cashier", description="Pay money back", approval_required=True)
    held = await api.run(intent=MONEY)
    await agents.add("refund", description=MONEY)
    await api.decide(held, "approve")
    [attempt] = (await api.final(held["task_id"]))["attempts"]
    assert outcome(attempt) == ("cashier", "lexical")


async def test_a_task_queues_for_its_match_and_not_for_a_lesser_one(api, agents):
    gate = Gate()
    await agents.add("refund", gate, description=MONEY, runtime={"max_concurrency": 1})
    await agents.add("track", description=PARCEL)
    _, second = [await api.start(intent=ABOUT_MONEY) for _ in range(2)]
    assert (await api.get(second))["state"] == "queued"
    gate.set()
    assert story(await api.final(second)) == [("refund", "done")]


async def leave(cluster, agents, agent):
    """The router has known the agent, and knows that it has left."""
    send(cluster.router_url, "GET", "/v1/candidates")
    await agents.remove(agent)
    send(cluster.router_url, "GET", "/v1/candidates")


@pytest.mark.settings({"router": {"route_timeout_grace": 30}})
@pytest.mark.parametrize(
    ("other_id", "other", "task"),
    [
        ("cashier", {"description": "Pay money out"}, {"intent": ABOUT_MONEY}),
        ("cashier", {"description": "Pay money out"}, {"intent": ABOUT_MONEY, "tags": ["refund"]}),
        ("cashier", {"description": f"{MONEY} too"}, {"intent": MONEY}),
        ("refund", {"description": PARCEL}, {"intent": ABOUT_MONEY}),
        ("refund", {"description": MONEY}, {"intent": ABOUT_MONEY, "zone": "inside"}),
        ("refund", {"description": MONEY}, {"tags": ["refund"], "zone": "inside"}),
    ],
    ids=["lesser", "tagged", "close", "same id", "other zone", "other zone, by tags"],
)
async def test_a_match_that_is_restarting_is_waited_for(
    cluster, api, agents, other_id, other, task
):
    own = {"description": MONEY, "runtime": {"zone": "inside"}}
    await agents.add(other_id, agent_id="other", **other)
    await leave(cluster, agents, await agents.add("refund", **own))
    task_id = await api.start(**task)
    await agents.add("refund", **own)
    assert story(await api.final(task_id)) == [("refund", "done")]


@pytest.mark.settings({"router": {"route_timeout_grace": 600}})
async def test_a_new_version_of_the_match_need_not_wait_for_the_old(cluster, api, agents):
    await leave(cluster, agents, await agents.add("refund", description=MONEY))
    await agents.add("refund", description=f"{MONEY} too")
    assert (await api.run(intent=MONEY))["state"] == "succeeded"


@pytest.fixture
def slow_fit(monkeypatch):
    """The index is not ready until this event is set."""
    ready, fit = threading.Event(), Lexical.fit
    monkeypatch.setattr(Lexical, "fit", lambda *args: (ready.wait(10), fit(*args)))
    yield ready
    ready.set()


@pytest.mark.settings({"limits": {"max_queued_tasks": 2}})
async def test_a_slow_match_is_waited_for_in_the_queue(api, agents, slow_fit):
    await agents.add("refund", description=MONEY)
    assert (await api.run(intent=MONEY, timeout_sec=0.1))["state"] == "timed_out"
    kept, cancelled = [await api.start(intent=MONEY) for _ in range(2)]
    assert (await api.get(kept))["state"] == "queued"
    status, problem = await api.call("POST", "", {"intent": MONEY})
    assert (status, problem["code"]) == (429, "queue_full")
    assert (await api.run("refund"))["state"] == "succeeded"
    await api.ok("POST", f"/{cancelled}/cancel")
    slow_fit.set()
    assert story(await api.final(kept)) == [("refund", "done")]
    assert story(await api.final(cancelled)) == []


async def test_tasks_that_are_matched_together_do_not_overfill_an_instance(api, agents, slow_fit):
    gate = Gate()
    await agents.add("refund", gate, description=MONEY, runtime={"max_concurrency": 1})
    ids = await asyncio.gather(*(api.start(intent=MONEY) for _ in range(6)))
    slow_fit.set()

    async def running():
        return [(await api.get(each))["state"] for each in ids].count("running")

    await until(running)
    assert await running() == 1
    gate.set()
    assert {(await api.final(each))["state"] for each in ids} == {"succeeded"}


def test_a_tie_never_waits_for_the_registry_and_other_intents_only_once(cluster, monkeypatch):
    asked = []

    async def unanswered(registry):
        asked.append(registry)

    register(cluster, "clerk", REFUND, TRACK)
    send(cluster.router_url, "GET", "/v1/candidates")
    monkeypatch.setattr(RegistryWatcher, "catch_up", unanswered)
    now = time.monotonic()
    frozen = property(lambda _: now, lambda *_: None)
    monkeypatch.setattr(RegistryWatcher, "heard_at", frozen, raising=False)
    for tags, count in ((["shop"], 0), ([], 1), ([], 1)):
        assert outcome(route(cluster, intent=MONEY, tags=tags)) == ("refund", "lexical")
        assert len(asked) == count
    assert route(cluster, intent="xyz")["state"] == "unrouted"
    assert len(asked) == 2
