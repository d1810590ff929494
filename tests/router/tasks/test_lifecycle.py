"""The real rules under random events, with a hand-driven clock and no I/O."""

import copy
from collections import Counter
from functools import partial
from random import Random

import pytest

from agent_reach.protocol import codec
from agent_reach.protocol.errors import Conflict, InvalidRequest
from agent_reach.protocol.hops import Deferred, Done, Failed, HandedOff, Next, Rejected
from agent_reach.protocol.manifest import Skill
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import (
    FINAL,
    HELD,
    Denial,
    Error,
    Hold,
    Resolution,
    Task,
    TaskRecord,
    Verdict,
    Waiting,
)
from agent_reach_hosting.settings import RouterSettings, Settings
from agent_reach_router.placement.member import Member, Offer
from agent_reach_router.placement.place import PlacementRequest
from agent_reach_router.tasks import hops, lifecycle, requests, routing
from agent_reach_router.tasks.stored_task import Approval, Progress
from agent_reach_router.transports.channel import TransportError

SETTINGS = Settings(router=RouterSettings(max_hops=5, task_timeout_sec=100, hold_timeout_sec=60))
SKILLS = [
    Skill("plain", "", ""),
    Skill("other", "", ""),
    Skill("guarded", "", "", approval_required=True),
    Skill("once", "", "", at_most_once=True),
]
OFFERS = [Offer(Member(None), "a", each.skill_id, each, frozenset(), None, None) for each in SKILLS]
MISHAPS = ["busy", "unreachable", "handed_back", "connection_lost", "bad_reply", "hop_timeout"]
OUTCOMES = [
    Done(1),
    Failed(Error("broke")),
    *[Failed(Error("broke"), retryable=True)] * 3,
    *[HandedOff(Next(["x"]), 1)] * 3,
    HandedOff(Next(["x"], fallback_tags=["y"]), 2, {"approval_required": True}),
    Deferred(1),
    Rejected("no"),
    Rejected("no", Next(["y"], payload=3)),
    *(TransportError(code, "") for code in MISHAPS),
]
CALL_HOLDS = [Hold(name, "", moment(1100), {"call_id": name}) for name in ("c1", "c2")]


def routers_rule(entry, random):
    """Something that the hop loop could do to the task as it stands."""
    if random.random() < 0.1:
        return hops.time_out
    if entry.progress.flight:
        if random.random() < 0.2:
            call_hold = random.choice([None, None, *CALL_HOLDS])
            return partial(hops.follow_waits, random.random() < 0.7, call_hold)
        excuses = hops.Excuses(*(random.random() < 0.2 for _ in "123"))
        return partial(hops.settle, random.choice(OUTCOMES), excuses=excuses)
    if entry.progress.pause_requested:
        return hops.pause_if_requested
    demands = routing.demands(entry, SETTINGS)
    if not demands or random.random() < 0.05:
        return partial(hops.find_nobody, [])
    if random.random() < 0.1:
        return partial(hops.wait, Waiting("agents_busy", "", "x", None, moment(0)), OFFERS[0])
    return partial(hops.dispatch, random.choice(demands), random.choice(OFFERS))


def outside_rule(entry, random):
    """Anything at all may come from outside, in any state."""
    hold = entry.record.hold
    hold_id = hold.hold_id if hold and random.random() < 0.9 else "stale"
    answer = random.choice([{}, {"output": 1}, {"error": "no"}, *[{"tags": ["x"]}] * 4])
    rules = {
        partial(requests.cancel, "why"): 1,
        partial(requests.pause, "ann"): 3,
        partial(requests.resume, "ann"): 5,
        partial(requests.approve, Verdict(hold_id), "boss"): 6,
        partial(requests.deny, Denial(hold_id), "boss"): 1,
        partial(requests.resolve, Resolution(hold_id, **answer), "boss"): 6,
        requests.expire_hold: 2,
    }
    return random.choices(list(rules), list(rules.values()))[0]


def stored(entry):
    return codec.to_json(entry.record), codec.to_json(entry.progress)


def check(entry):
    record, progress = entry.record, entry.progress
    assert (record.hold is not None) == (record.state in HELD)
    assert (record.finished_at is not None) == (record.state in FINAL)
    assert (record.error is not None) == (record.state in FINAL - {"succeeded"})
    running = [each for each in record.attempts if each.status == "running"]
    assert running == (record.attempts[-1:] if progress.flight else [])
    if progress.flight:
        assert record.state == ("awaiting_approval" if record.hold in CALL_HOLDS else "running")
        assert not record.context["approval_required"]
        assert running[0].skill_id != "guarded" or progress.approval == Approval.of(
            "guarded", entry.payload_of(progress.flight)
        )
    elif record.state not in FINAL:
        assert (progress.clock_stopped_at is not None) == (record.state in HELD)
        assert record.state in HELD or not progress.pause_requested
    assert all(each.hop <= SETTINGS.router.max_hops for each in record.attempts)
    spent = Counter(
        each.matched_by == "fallback_tags"
        for each in entry.round
        if each.status in ("failed", "timed_out")
        and each.counts
        and each.error.code != "unreachable"
    )
    assert max(spent.values(), default=0) <= SETTINGS.router.max_attempts
    maybe_run = [
        each
        for each in entry.round
        if each.skill_id == "once"
        and each.status != "rejected"
        and (each.error is None or each.error.code not in ("unreachable", "retry_later"))
    ]
    assert len(maybe_run) <= 1


def live_a_life(random):
    """Yields each state that the task passes through."""
    now = 1000.0
    task = Task(tags=["x"], on_unrouted=random.choice(["return", "needs_human"]))
    entry, steps_since_final = requests.new_task(task, "ann", "", SETTINGS, now), 0
    while steps_since_final < 4:
        now += random.choices([1, 70], [40, 1])[0]
        from_router = entry.needs_driver and random.random() < 0.85
        rule = (routers_rule if from_router else outside_rule)(entry, random)
        was, before = entry.record.state, stored(entry)
        left_sec = entry.remaining_sec(now)
        changed = copy.copy(entry)
        changed.record = codec.from_json(before[0], TaskRecord)
        changed.progress, changed.events = codec.from_json(before[1], Progress), []
        steps_since_final += was in FINAL
        try:
            rule(changed, SETTINGS, now)
        except (Conflict, InvalidRequest):
            assert not from_router
            continue
        entry = changed
        assert entry.events or stored(entry) == before
        assert not (was in FINAL and entry.events)
        kinds = [each.type for each in entry.events]
        assert (kinds[-1:] == ["finished"]) == (was not in FINAL and entry.record.state in FINAL)
        assert entry.remaining_sec(now) == pytest.approx(left_sec)  # no rule gives or takes time
        check(entry)
        entry.revision += bool(entry.events)
        yield entry.record.state


def test_no_order_of_events_breaks_an_invariant():
    seen = {state for seed in range(1500) for state in live_a_life(Random(seed))}
    assert seen == FINAL | HELD | {"queued", "running"}


@pytest.mark.parametrize("state", sorted(FINAL))
def test_no_move_leaves_a_final_state(state):
    for move in lifecycle.MOVES:
        with pytest.raises(Conflict):
            lifecycle.after(state, move)


def test_the_clock_stops_during_a_hold():
    entry = requests.new_task(Task(tags=["x"], timeout_sec=10), "ann", "", SETTINGS, 1000)
    hops.dispatch(PlacementRequest(["x"], None, {}, "tags"), OFFERS[2], entry, SETTINGS, 1004)
    requests.approve(Verdict(entry.record.hold.hold_id), "boss", entry, SETTINGS, 1050)
    hops.time_out(entry, SETTINGS, 1055)
    assert entry.record.state == "queued"
    hops.time_out(entry, SETTINGS, 1056)
    assert entry.record.state == "timed_out"
