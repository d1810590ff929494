"""Which of the holds in task records wait for a person, and for what kind of decision."""

from msgspec.structs import replace

from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.tasks import Hold, HoldKind, TaskRecord

APPROVALS = frozenset({"approval", "possible_repeat"})
_KIND_BY_STATE: dict[str, HoldKind] = {"needs_human": "human", "paused": "pause"}


def open_in(record: TaskRecord | CallRecord) -> list[Hold]:
    """In it and below it. `holds` may be cut short, and an older router sends a bare `hold`."""
    listed = record.holds if isinstance(record, TaskRecord) else []
    if record.hold and all(each.hold_id != record.hold.hold_id for each in listed):
        kind = _KIND_BY_STATE.get(record.state, record.hold.kind)
        return [replace(record.hold, kind=kind), *listed]
    return listed


def is_below(record: TaskRecord | CallRecord, hold: Hold) -> bool:
    return isinstance(record, TaskRecord) and hold.task_id not in (None, record.task_id)
