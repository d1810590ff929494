"""The placement rules, on a clock driven by hand."""

from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach_hosting.protocol.snapshot import Score
from agent_reach_router.placement.place import PlacementRequest, place
from tests.router.placement.fleets import fleet_of, instance

WORK = PlacementRequest(["work"], None, {}, "tags")


def chosen(fleet, now=0):
    return {place(fleet, WORK, now, Random(seed)).offer.instance_id for seed in range(20)}


def naive_choices(fleet, request, now):
    """Whether there is room, and the rank of each offer that would do."""
    found = []
    for member in fleet.members.values():
        name, manifest = member.instance.instance_id, member.instance.manifest
        limit, ejected = manifest.runtime.max_concurrency, now < member.ejected_until
        for skill in manifest.skills:
            if (
                set(request.tags) <= {*manifest.tags, skill.skill_id}
                and request.skill_id in (None, skill.skill_id)
                and skill.input_schema in ("any", "text" if request.payload == "a" else "number")
                and {"*", skill.skill_id} & set(request.may_use)
                and request.zone in (None, manifest.runtime.zone)
                and not member.instance.drained
                and (manifest.agent_id, skill.skill_id) not in request.rejected_by
                and (request.last_resort or not ejected)
            ):
                tier = ejected, name in request.tried, member.in_flight >= limit or ejected
                health = member.score.health - member.in_flight / limit / 2
                found.append((tier, (name, skill.skill_id), (health, member.score.success_rate)))
    best = min((tier for tier, _, _ in found), default=(False,))
    return not best[-1], {key: rank for tier, key, rank in found if tier == best}


@given(st.integers(0, 2**32), st.sampled_from([1, 2, 4, 60]))
def test_place_agrees_with_a_naive_twin(seed, size):
    random = Random(seed)
    pick = random.choice
    fleet = fleet_of(
        *(
            instance(
                str(number),
                {key: pick(["any", "text", "number"]) for key in pick(["x", "y", "xy"])},
                agent_id=pick("ab"),
                tags=pick([["red"], ["red", "x"]]),
                drained=random.random() < 0.2,
                zone=pick([None, "in"]),
                max_concurrency=2,
            )
            for number in range(size)
        )
    )
    for member in fleet.members.values():
        member.score, member.in_flight = Score(pick([0.5, 1]), pick([0.5, 1])), pick([0, 1, 2])
        if random.random() < 0.2:
            member.failed(0, unreachable=True)
    for _ in range(20):
        request = PlacementRequest(
            *pick([(["red"], None), (["red", "x"], None), ([], "x"), (["x"], "y")]),
            payload=pick(["a", 1]),
            matched_by="tags",
            zone=pick([None, None, "in"]),
            may_use=pick([("*",), ("*",), ("x",)]),
            rejected_by=pick([(), [("a", "x")]]),
            tried=pick([(), ["0", "1"]]),
            last_resort=pick([True, False]),
        )
        has_room, ranks = naive_choices(fleet, request, 0)
        placement = place(fleet, request, 0, random)
        assert (placement is not None) == bool(ranks)
        if placement:
            rank = ranks[placement.offer.instance_id, placement.offer.skill.skill_id]
            assert len(placement.busy) == (0 if has_room else len(ranks))
            assert size > 4 or rank == max(ranks.values())  # a large fleet is only sampled


@pytest.mark.parametrize("size", [3, 200])
def test_hops_in_flight_spread_a_burst_though_the_snapshot_favours_one(size):
    fleet = fleet_of(*(instance(str(n)) for n in range(size)), scores={"0": Score(0.99)})
    random = Random(1)
    for _ in range(10 * size):
        place(fleet, WORK, 0, random).offer.member.dispatched(0)
    loads = Counter({key: member.in_flight for key, member in fleet.members.items()})
    assert 7 <= min(loads.values()) <= max(loads.values()) <= 13


@pytest.fixture
def pair():
    """A fleet, and the member of it that ranks first."""
    fleet = fleet_of(instance("best"), instance("other"), scores={"other": Score(0.5)})
    return fleet, fleet.members["best"]


def test_an_instance_is_ejected_by_the_fifth_failure_in_a_row(pair):
    fleet, best = pair
    for _ in range(2):
        best.answered()
        for _ in range(4):
            best.failed(0, unreachable=False)
    assert chosen(fleet) == {"best"}
    best.failed(0, unreachable=False)
    assert chosen(fleet) == {"other"}


def test_an_unreachable_instance_is_ejected_at_once_and_probed_after_growing_pauses(pair):
    fleet, best = pair
    now = 0
    for pause in (0.5, 1, 2, 4, 8, 8):
        best.failed(now, unreachable=True)
        now += pause
        assert (chosen(fleet, now - 0.01), chosen(fleet, now)) == ({"other"}, {"best"})
        best.dispatched(now)
        assert chosen(fleet, now) == {"other"}  # one probe at a time
        best.in_flight -= 1
    best.answered()
    assert chosen(fleet, now) == {"best"}


def test_hops_that_fail_together_lengthen_the_pause_once(pair):
    fleet, best = pair
    for now in (0, 0, 0.1, 0.4):
        best.failed(now, unreachable=True)
    assert chosen(fleet, 0.5) == {"best"}


def test_the_last_candidate_is_never_ejected():
    fleet = fleet_of(instance("only"))
    for _ in range(10):
        fleet.members["only"].failed(0, unreachable=False)
    assert chosen(fleet) == {"only"}


def test_a_busy_instance_is_left_alone_for_as_long_as_it_asks(pair):
    fleet, best = pair
    best.was_busy(0, retry_after_sec=3)
    assert (chosen(fleet, 2.9), chosen(fleet, 3)) == ({"other"}, {"best"})
