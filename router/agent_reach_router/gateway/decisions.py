"""What people, time and the death of a router may do to a call."""

import math
from collections.abc import Callable
from random import Random
from typing import Literal

from agent_reach.protocol.calls import DEAD_LETTERS, Intervention
from agent_reach.protocol.errors import Conflict
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Error, Verdict
from agent_reach.server.settings import Settings
from agent_reach_router.gateway import access, compensation
from agent_reach_router.gateway.call import Call
from agent_reach_router.gateway.execution import NoReply

# Changes a call in place, or raises Conflict. It is applied again if another change came first.
CallRule = Callable[[Call, Settings, float], None]


def approve(verdict: Verdict, by: str, call: Call, settings: Settings, now: float) -> None:
    """What is sent is the stored body, which no repeat can change."""
    _check_hold(verdict, call, now)
    # Its task's clock has stood still, so the time for retries is what it was before the hold.
    _send_off(call, settings, now, call.progress.retry_until - call.record.created_at.timestamp())
    _sign("approve", by, verdict.note, call, now)


def deny(verdict: Verdict, by: str, call: Call, settings: Settings, now: float) -> None:
    _check_hold(verdict, call, now)
    _sign("deny", by, verdict.note, call, now)
    call.end("denied", Error("denied", verdict.note or f"denied by {by}"), now)


def retry(note: str, by: str, call: Call, settings: Settings, now: float) -> None:
    _check_dead_letter(call)
    _send_off(call, settings, now)
    _sign("retry", by, note, call, now)


def discard(note: str, by: str, call: Call, settings: Settings, now: float) -> None:
    _check_dead_letter(call)
    _sign("discard", by, note, call, now)
    call.end("discarded", Error("discarded", note or f"discarded by {by}"), now)


def drop_hold(why: Error, call: Call, settings: Settings, now: float) -> None:
    if call.record.hold is None:
        raise Conflict("hold_over", "this hold has been decided")
    call.end("discarded", why, now)


def take_over(lapsed_owner: str, call: Call, settings: Settings, now: float) -> None:
    if call.owner != lapsed_owner:
        raise Conflict("taken_over", "another router was first")
    call.owner = None  # a running call without an owner goes to the router that commits it
    if call.progress.sending_since is not None:
        lost = NoReply("lost", Error("router_lost", "the router stopped while it was sending"))
        compensation.settle(call, lost, settings, now, Random())


def _send_off(call: Call, settings: Settings, now: float, left_sec: float = math.inf) -> None:
    target = access.enabled_target(call.record.target_id, settings)
    call.send_off(None, min(target.retry.max_elapsed_ms / 1000, left_sec), now)


def _check_hold(verdict: Verdict, call: Call, now: float) -> None:
    hold = call.record.hold
    if hold is None or hold.hold_id != verdict.hold_id or hold.expires_at.timestamp() <= now:
        raise Conflict("hold_over", "this hold has been decided, has expired or is not the call's")


def _check_dead_letter(call: Call) -> None:
    if call.record.state not in DEAD_LETTERS:
        raise Conflict("wrong_state", f"a call that is {call.record.state} is no dead letter")


def _sign(
    action: Literal["approve", "deny", "retry", "discard"],
    by: str,
    note: str,
    call: Call,
    now: float,
) -> None:
    earlier = call.record.interventions[1 - compensation.MAX_HISTORY :]
    call.record.interventions = [*earlier, Intervention(moment(now), by, action, note)]
