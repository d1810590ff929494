"""Which of the holds in task records wait for a person, and for what kind of decision."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.tasks import Hold, HoldKind, TaskRecord

APPROVALS = frozenset({"approval", "possible_repeat"})
_KIND_BY_STATE: dict[str, HoldKind] = {"needs_human": "human", "paused": "pause"}


class Undecided(NamedTuple):
    """A task is here once for each of its own holds, which is then its `hold`."""

    approvals: list[TaskRecord]
    needs_human: list[TaskRecord]
    questions: list[TaskRecord]


def open_in(record: TaskRecord | CallRecord) -> list[Hold]:
    """In it and below it. `holds` may be cut short, and an older router sends a bare `hold`."""
    listed = record.holds if isinstance(record, TaskRecord) else []
    if record.hold and all(each.hold_id != record.hold.hold_id for each in listed):
        kind = _KIND_BY_STATE.get(record.state, record.hold.kind)
        return [replace(record.hold, kind=kind), *listed]
    return listed


def is_below(record: TaskRecord | CallRecord, hold: Hold) -> bool:
    return isinstance(record, TaskRecord) and hold.task_id not in (None, record.task_id)


def undecided(held_tasks: Iterable[TaskRecord], held_calls: Iterable[CallRecord]) -> Undecided:
    """Each hold once. A held call holds its task under the same id, and that hold is the call's."""
    found, seen = Undecided([], [], []), {call.hold.hold_id for call in held_calls if call.hold}
    queues = dict.fromkeys(APPROVALS, found.approvals) | {"input": found.questions}
    for task in held_tasks:
        for hold in open_in(task):
            if not (hold.kind == "pause" or hold.hold_id in seen or is_below(task, hold)):
                seen.add(hold.hold_id)
                queue = queues.get(hold.kind, found.needs_human)
                queue.append(replace(task, hold=hold, holds=[hold]))
    return found
