"""Claiming a call: finding what it repeats, or recording it, in one transaction.

So of any number of equal calls, on any number of routers, one is sent; and of two that may replace
each other, the second always sees the first.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from agent_reach_router.gateway import repeats
from agent_reach_router.gateway.call import Call, Origin
from agent_reach_router.journal import call_reads, call_writes, operations, side_effects
from agent_reach_router.journal.call_writes import CallChange, Key, Verdict
from agent_reach_router.journal.operations import Operation
from agent_reach_router.journal.script import Script
from agent_reach_router.journal.side_effects import Rival, Vantage


class Claim(NamedTuple):
    """Who wants a call sent. An operator, or a hold that is lifted, brings no keys."""

    origin: Origin | None
    content: str = ""
    keys: Sequence[Key] = ()
    is_asked_for: bool = True
    may_hold: bool = True  # as a possible repeat
    minds_held: bool = True  # or only those rivals that have been sent off

    @property
    def wording(self) -> Key | None:
        """Of its own key, which a `dedupe_window_ms` is not."""
        has_key = self.keys and self.keys[0].for_sec is None
        return repeats.worded(self.keys[0], self.content) if has_key else None


class Found(NamedTuple):
    """The call is an earlier one, or has that one's name."""

    first: Call
    then: Literal["join", "send_again", "refuse"]


class Rivals(NamedTuple):
    """The outstanding calls that it must be held beside; or none, if it is held in vain."""

    call_ids: list[str]


Outcome = Verdict | Found | Rivals


def claim(call: Call, asked: Claim, change: CallChange) -> Script[Outcome]:
    operation, seen_from = yield from _place(call, asked)
    if operation and operation.replayed < operation.passed:
        failed = yield from _load(operation.ref)
        if failed and failed.record.failure:
            operation.replayed += 1
            yield from operations.put(operation)
            return Found(failed, "join")

    found = None if call.revision else (yield from _by_key(asked, seen_from))
    if (found is None or found.then == "send_again") and asked.origin and call.progress.is_write:
        root_task_id = asked.origin.root_task_id
        rivals = yield from side_effects.rivals(seen_from, call.side_effect, root_task_id)
        if asked.origin.step:  # a flow takes no other path for a failure, so none is replayed
            rivals = [each for each in rivals if each.may_apply]
        same = repeats.same_among(rivals, call.side_effect) if asked.is_asked_for else None
        if same and not same.may_apply and operation and operation.ref == same.call_id:
            same = None  # this hop has its own count of how often that is replayed
        if same and (first := (yield from _load(same.call_id))):
            found = Found(first, "join")
        elif found is None and asked.may_hold:
            call_ids = yield from _to_be_held_beside(rivals, asked)
            if bool(call_ids) != bool(
                call.record.hold and call.record.hold.kind == "possible_repeat"
            ):
                return Rivals(call_ids)

    if found is None:
        [verdict] = yield from call_writes.save([change])
        if verdict == "accepted" and asked.is_asked_for:
            yield from _record(call, asked, operation, seen_from, is_new=not call.revision)
        return verdict
    if found.then == "join":
        first_id = found.first.record.call_id
        yield from call_writes.add_repeat(first_id, change.router_id, asked.keys, asked.wording)
        yield from _record(found.first, asked, operation, seen_from, is_new=False)
    return found


def refuse(call: Call, asked: Claim, change: CallChange) -> Script[Verdict]:
    """The gateway's own refusal is a failure like any other, for a retry to replay."""
    operation, _ = yield from _place(call, asked)
    [verdict] = yield from call_writes.save([change])
    yield from _record(call, asked, operation, [], is_new=True)
    return verdict


def has_rivals(call: Call, origin: Origin) -> Script[bool]:
    seen_from = yield from side_effects.vantages(origin.levels)
    rivals = yield from side_effects.rivals(seen_from, call.side_effect, origin.root_task_id)
    return any(each.may_apply for each in rivals)


def merge(repeat: Call, first: Call, change: CallChange) -> Script[Verdict]:
    """A person has said that the two are one, so whoever asked for the repeat has got the first."""
    as_it_is = yield from _load(first.record.call_id)
    if as_it_is is None or as_it_is.revision != first.revision:
        return "stale"
    [verdict] = yield from call_writes.save([change])
    if verdict == "accepted":
        yield from operations.redirect(repeat.record.call_id, first.record.call_id)
        for origin in repeat.waiters:
            seen_from = yield from side_effects.vantages(origin.levels)
            yield from side_effects.add(first.side_effect, seen_from, is_new=False)
        if first.is_in_doubt or first.record.findings:  # the attempt may have reworded it twice
            yield from side_effects.put_in_doubt(first.record.call_id)
    return verdict


def _to_be_held_beside(rivals: list[Rival], asked: Claim) -> Script[list[str]]:
    call_ids = [each.call_id for each in rivals if each.may_apply]
    if not asked.minds_held:
        for call_id in list(call_ids):
            if (rival := (yield from _load(call_id))) and rival.record.hold:
                call_ids.remove(call_id)
    return call_ids[: side_effects.MAX_SHOWN]


def _place(call: Call, asked: Claim) -> Script[tuple[Operation | None, list[Vantage]]]:
    """Where in its tree the call is asked for, and what that hop remembers of it."""
    if (origin := asked.origin) is None or not origin.levels:
        return None, []
    own = origin.levels[-1]
    if asked.is_asked_for:
        yield from operations.move_on(own.scope, own.attempt)
    if asked.is_asked_for and asked.wording is None:  # a read without a name is always new
        return None, []
    seen_from = yield from side_effects.vantages(origin.levels)
    if asked.wording is None:
        return None, seen_from
    operation = Operation(
        own.scope,
        asked.wording.text,
        "call",
        call.record.call_id,
        asked.content,
        0,
        origin.root_task_id,
        origin.task_id,
        own.attempt,
        own.attempt,
    )
    if known := (yield from operations.find(own.scope, operation.key)):
        operation = known.asked_again(operation)
        seen_from[-1] = seen_from[-1]._replace(first_attempt=operation.first_attempt)
    return operation, seen_from


def _by_key(asked: Claim, seen_from: list[Vantage]) -> Script[Found | None]:
    keys = [*filter(None, [asked.wording]), *asked.keys]
    known = yield from call_writes.known_keys([key.text for key in keys])
    for key in keys:
        if key.text not in known or not (named := (yield from _load(known[key.text]))):
            continue
        first = named
        while first.record.same_as and (earlier := (yield from _load(first.record.same_as))):
            first = earlier
        stands_for_it = key == asked.wording or named.progress.content == asked.content
        if not stands_for_it and seen_from:
            own = seen_from[-1]
            attempt = yield from side_effects.last_asked_by(own.scope, first.record.call_id)
            stands_for_it = first.is_in_doubt or attempt not in (None, own.attempt)
        then = repeats.on_same_key(first, asked.content, stands_for_it=stands_for_it)
        if then != "replace":
            return Found(first, then)
        if first.record.state == "denied" and key != asked.wording:
            denied = repeats.worded(key, first.progress.content)
            yield from call_writes.put_keys([(denied.text, first.record.call_id, None)])
    return None


def _record(
    call: Call, asked: Claim, operation: Operation | None, seen_from: list[Vantage], *, is_new: bool
) -> Script[None]:
    if seen_from:
        levels = seen_from if call.progress.is_write else seen_from[-1:]
        is_reworded = asked.content != call.progress.content
        yield from side_effects.add(
            call.side_effect, levels, is_new=is_new, is_reworded=is_reworded
        )
        if call.is_in_doubt and call.record.failure:
            yield from side_effects.put_in_doubt(call.record.call_id)
    if operation:
        origin, is_open = call.progress.origin, call.record.duration_ms is None
        operation.ref, operation.failed = call.record.call_id, int(bool(call.record.failure))
        operation.is_shared = int(is_open and (not origin or origin.task_id != operation.task_id))
        yield from operations.put(operation)


def _load(call_id: str) -> Script[Call | None]:
    stored = yield from call_reads.one(call_id)
    return Call.of(stored) if stored else None
