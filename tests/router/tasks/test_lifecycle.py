"""The real rules under random events, with a hand-driven clock and no I/O."""

import copy
from collections import Counter
from functools import partial
from random import Random

import pytest
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.errors import Conflict, InvalidRequest
from agent_reach.protocol.hops import Deferred, Done, Failed, HandedOff, Next, Rejected
from agent_reach.protocol.manifest import Manifest, Runtime, Skill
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
from agent_reach_hosting.protocol.snapshot import Instance
from agent_reach_hosting.settings import RouterSettings, Settings
from agent_reach_router.operations.operation import Waits
from agent_reach_router.placement.member import Member, Offer
from agent_reach_router.placement.place import PlacementRequest
from agent_reach_router.tasks import decisions, hops, lifecycle, outcomes, requests, routing
from agent_reach_router.tasks.execution import ExecutionState
from agent_reach_router.transports.channel import TransportError

SETTINGS = Settings(router=RouterSettings(max_hops=5, task_timeout_sec=100, hold_timeout_sec=60))
SKILLS = [
    Skill("plain", "", ""),
    Skill("other", "", ""),
    Skill("guarded", "", "", approval_required=True),
    Skill("once", "", "", at_most_once=True),
]
MEMBER = Member(Instance("i", Manifest("a", Runtime()), "default"))
OFFERS = [Offer(MEMBER, "a", each.skill_id, each, frozenset(), None, None) for each in SKILLS]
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
CALL_HOLDS = [Hold(name, "", moment(1100), {"call_id": name}, task_id="t") for name in ("c1", "c2")]
BELOW = (False, False), (True, False), (True, True)


def hear_of(waits, task, settings, now):
    task.waits = waits
    hops.follow_subtasks(task.execution.attempt is not None, task, settings, now)


def routers_rule(task, random):
    """Something that the hop loop could do to the task as it stands."""
    if random.random() < 0.1:
        return hops.time_out
    if task.execution.attempt:
        if random.random() < 0.2:
            call_hold = random.choice([None, None, *CALL_HOLDS])
            return partial(hear_of, Waits(1, False, *random.choice(BELOW), call_hold))
        circumstances = outcomes.FailureContext(*(random.random() < 0.2 for _ in "123"))
        return partial(outcomes.settle, random.choice(OUTCOMES), circumstances=circumstances)
    if task.execution.pause_requested:
        return hops.advance
    alternatives = routing.placement_requests(task, SETTINGS)
    if not alternatives or random.random() < 0.05:
        return partial(hops.find_nobody, [])
    if random.random() < 0.1:
        return partial(hops.wait, Waiting("agents_busy", "", "x", None, moment(0)), OFFERS[0])
    return partial(hops.dispatch, random.choice(alternatives), random.choice(OFFERS))


def outside_rule(task, random):
    """Anything at all may come from outside, in any state."""
    hold = task.record.hold
    hold_id = hold.hold_id if hold and random.random() < 0.9 else "stale"
    answer = random.choice([{}, {"output": 1}, {"error": "no"}, *[{"tags": ["x"]}] * 4])
    rules = {
        partial(decisions.cancel, "why"): 1,
        partial(decisions.pause, "ann"): 3,
        partial(decisions.resume, "ann"): 5,
        partial(decisions.approve, Verdict(hold_id), "boss"): 6,
        partial(decisions.deny, Denial(hold_id), "boss"): 1,
        partial(decisions.resolve, Resolution(hold_id, **answer), "boss"): 6,
        partial(hear_of, replace(task.waits, hold=None)): 2,
    }
    return random.choices(list(rules), list(rules.values()))[0]


def stored(task):
    return codec.to_json(task.record), codec.to_json(task.execution)


def check(task):
    record, execution = task.record, task.execution
    assert (record.hold is not None) == (record.state in HELD)
    assert (record.finished_at is not None) == (record.state in FINAL)
    assert (record.error is not None) == (record.state in FINAL - {"succeeded"})
    running = [each for each in record.attempts if each.status == "running"]
    assert running == (record.attempts[-1:] if execution.attempt else [])
    if execution.attempt:
        assert record.state == ("awaiting_approval" if record.hold in CALL_HOLDS else "running")
        assert not record.context["approval_required"]
        shown = "guarded", codec.digest(task.payload_of(execution.attempt))
        assert (
            running[0].skill_id != "guarded" or (task.approval.ref, task.approval.content) == shown
        )
    elif record.state not in FINAL:
        is_stopped = execution.clock_stopped_at is not None
        assert is_stopped == (record.state in HELD) or task.waits.has_subtasks
        assert record.state in HELD or not execution.pause_requested
    assert all(each.hop <= SETTINGS.router.max_hops for each in record.attempts)
    spent = Counter(
        each.matched_by == "fallback_tags"
        for each in task.round
        if each.status in ("failed", "timed_out")
        and each.counts
        and each.error.code != "unreachable"
    )
    assert max(spent.values(), default=0) <= SETTINGS.router.max_attempts
    maybe_run = [
        each
        for each in task.round
        if each.skill_id == "once"
        and each.status != "rejected"
        and (each.error is None or each.error.code not in ("unreachable", "retry_later"))
    ]
    assert len(maybe_run) <= 1


def live_a_life(random):
    """Yields each state that the task passes through."""
    now = 1000.0
    request = Task(task_id="t", tags=["x"], on_unrouted=random.choice(["return", "needs_human"]))
    task, steps_since_final = requests.new_task(request, "ann", "", SETTINGS, now), 0
    while steps_since_final < 4:
        now += random.choices([1, 70], [40, 1])[0]
        from_router = task.needs_driver and random.random() < 0.85
        rule = (routers_rule if from_router else outside_rule)(task, random)
        was, before = task.record.state, stored(task)
        left_sec = task.remaining_sec(now)
        changed = copy.copy(task)
        changed.record = codec.from_json(before[0], TaskRecord)
        changed.execution, changed.events = codec.from_json(before[1], ExecutionState), []
        changed.operations, changed.changed_operations = dict(task.operations), {}
        changed.is_touched = False
        steps_since_final += was in FINAL
        try:
            rule(changed, SETTINGS, now)
            hops.advance(changed, SETTINGS, now)
        except (Conflict, InvalidRequest):
            assert not from_router
            continue
        task = changed
        assert task.is_changed or stored(task) == before
        assert not (was in FINAL and task.events)
        kinds = [each.type for each in task.events]
        assert (kinds[-1:] == ["finished"]) == (was not in FINAL and task.record.state in FINAL)
        assert task.remaining_sec(now) == pytest.approx(left_sec)  # no rule gives or takes time
        check(task)
        task.revision += bool(task.events)
        yield task.record.state


def test_no_order_of_events_breaks_an_invariant():
    seen = {state for seed in range(1500) for state in live_a_life(Random(seed))}
    assert seen == FINAL | HELD - {"awaiting_input"} | {"queued", "running"}


@pytest.mark.parametrize("state", sorted(FINAL))
def test_no_move_leaves_a_final_state(state):
    for move in lifecycle.MOVES:
        with pytest.raises(Conflict):
            lifecycle.after(state, move)


def test_the_clock_stops_during_a_hold():
    task = requests.new_task(Task(tags=["x"], timeout_sec=10), "ann", "", SETTINGS, 1000)
    hops.dispatch(PlacementRequest(["x"], None, {}, "tags"), OFFERS[2], task, SETTINGS, 1004)
    decisions.approve(Verdict(task.record.hold.hold_id), "boss", task, SETTINGS, 1050)
    hops.time_out(task, SETTINGS, 1055)
    assert task.record.state == "queued"
    hops.time_out(task, SETTINGS, 1056)
    assert task.record.state == "timed_out"
