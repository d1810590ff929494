"""What erasure leaves of a call: who did what, when and with which effect, and none of the words.

The record is built anew from the fields that stay, so a field that is added later goes by default.
"""

from collections.abc import Callable, Collection

from msgspec.structs import replace

from agent_reach.protocol.calls import OPEN, CallRecord, Result
from agent_reach.protocol.errors import Conflict
from agent_reach.protocol.names import new_id
from agent_reach.protocol.tasks import Erased, Error
from agent_reach_hosting.settings import Settings
from agent_reach_router.gateway.stored_call import DeliveryState, StoredCall
from agent_reach_router.journal import call_writes, erased
from agent_reach_router.journal.call_writes import CallChange, WriteResult
from agent_reach_router.journal.records import TASKS
from agent_reach_router.journal.script import Script

Write = Callable[[CallChange], Script[WriteResult]]

_KEPT = (
    *("call_id", "request_id", "task_id", "root_task_id", "identity_id", "target_id", "action"),
    *("state", "effect", "attempt_count", "served_by", "deduplicated", "same_as", "repeat_count"),
    *("created_at", "duration_ms"),
)


def code_of(error: Error | None) -> Error | None:
    return error and Error(error.code)


def erase(mark: Erased, call: StoredCall, settings: Settings, now: float) -> None:
    """A request that is out is waited for, or nobody would ever learn whether it took effect."""
    record, delivery = call.record, call.delivery
    if record.erased:
        raise Conflict("erased", "it has been erased already")
    if delivery.sending_since is not None and record.state == "running":
        raise Conflict("in_flight", "its request has yet to be answered")
    if record.state in (*OPEN, "failed"):  # it can never be sent now
        call.end("unknown" if call.is_in_doubt else "discarded", Error("erased"), now)
        call.committed_hold_id = None  # a hold that is dropped would free its keys
    call.record = CallRecord(
        **{name: getattr(record, name) for name in _KEPT},
        result=record.result and Result(record.result.status, None),
        error=code_of(record.error),
        attempts=[replace(each, error=code_of(each.error)) for each in record.attempts],
        interventions=[replace(each, note="") for each in record.interventions],
        findings=[replace(each, note="") for each in record.findings],
        erased=mark,
    )
    origin = delivery.origin
    origin = origin and replace(origin, on_behalf_of=None, session_id=None, step=None)
    call.delivery = DeliveryState(None, delivery.content, delivery.traceparent, origin)
    call.delivery.is_write, call.new_file_ids = delivery.is_write, frozenset()


def erased_quotes(call: StoredCall) -> Script[set[str]]:
    """The erased calls whose parameters its hold shows."""
    quotes = call.record.hold.pending.get("may_repeat", ()) if call.record.hold else ()
    return erased.calls_among([each["call_id"] for each in quotes if each["params"] is not None])


def unquote(call_ids: Collection[str], call: StoredCall, settings: Settings, now: float) -> None:
    """It becomes a new hold, since the tasks that wait for it keep a copy of each."""
    hold = call.record.hold
    if hold is None or hold.kind != "possible_repeat":
        raise Conflict("hold_over", "this hold has been decided")
    quotes = [
        each | {"params": None} if each["call_id"] in call_ids else each
        for each in hold.pending["may_repeat"]
    ]
    call.record.hold = replace(
        hold, hold_id=new_id(), pending=hold.pending | {"may_repeat": quotes}
    )


def unless_erased(task_id: str, write: Write | None, change: CallChange) -> Script[WriteResult]:
    """For the record of a refusal, which names its task without proof."""

    def script() -> Script[WriteResult]:
        if not (yield from erased.is_intact(task_id)):
            return "fenced"
        return (yield from write(change)) if write else (yield from call_writes.save([change]))[0]

    change.own_subjects.append(TASKS.subject(task_id))
    return script()
