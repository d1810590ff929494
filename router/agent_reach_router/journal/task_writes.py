"""Writing tasks and their timelines.

A write names the revision that it was made from, and is refused if the task has moved on. That one
rule fences off a router that lost its lease, lets one decision win on a hold, and keeps a late
result from replacing a cancel.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from agent_reach_router.journal import outbox, routers
from agent_reach_router.journal.script import Row, Script, Sql, SqlValues


def subject(task_id: str) -> str:
    return f"task {task_id}"


class TaskRow(NamedTuple):
    task_id: str
    identity_id: str
    parent_task_id: str | None
    created_at: float
    revision: int
    state: str
    owner: str | None
    deadline: float | None
    hold_until: float | None
    finished_at: float | None
    progress: bytes
    record: bytes
    mask: bytes | None = None


class EventRow(NamedTuple):
    at: float
    type: str
    hop: int | None
    attempt: int | None
    data: bytes


class Rider(NamedTuple):
    """A further write in a change's transaction. It makes a new script for each try."""

    script: Callable[[], Script[Any]]
    subjects: Sequence[str] = ()


class Change(Struct):
    """A task's next revision, with all that must be committed along with it."""

    router_id: str
    row: TaskRow
    events: Sequence[EventRow]
    new_labels: Iterable[str]
    old_labels: Iterable[str]
    messages: Sequence[outbox.Message]
    precondition: Rider | None = None  # unless it gives True, the change is refused
    consequences: Sequence[Rider] = ()

    @property
    def subjects(self) -> list[str]:
        """The parent too, so that its signal cannot go to a router that has just lost it."""
        own = [subject(each) for each in (self.row.task_id, self.row.parent_task_id) if each]
        riders = [*self.consequences, self.precondition]
        return own + [each for rider in riders if rider for each in rider.subjects]


class Notes(NamedTuple):
    """Events alone. Any router may add them, without disturbing the task's owner."""

    task_id: str
    events: Sequence[EventRow]
    max_events: int
    max_bytes: int

    @property
    def subjects(self) -> list[str]:
        return [subject(self.task_id)]


class Reminder(NamedTuple):
    """From a router to the task's owner, if that is another."""

    task_id: str
    router_id: str

    @property
    def subjects(self) -> list[str]:
        return [subject(self.task_id)]


class _Head(Struct):
    revision: int = 0
    owner: str | None = None
    finished_at: float | None = None
    last_seq: int = 0


_CHANGING = TaskRow._fields[TaskRow._fields.index("revision") :]
_PUT_TASKS = f"""
    INSERT INTO tasks ({", ".join(TaskRow._fields)}) {{values}} ON CONFLICT (task_id)
    DO UPDATE SET {", ".join(f"{column} = excluded.{column}" for column in _CHANGING)}"""
_ADD_EVENTS = "INSERT INTO events {values}"
_PUT_TOTALS = """INSERT INTO note_totals {values} ON CONFLICT (task_id)
                 DO UPDATE SET texts = excluded.texts, bytes = excluded.bytes"""
_BYTES_PER_EVENT = 64  # beside its data
_ADD_LABELS = "INSERT INTO task_labels {values} ON CONFLICT DO NOTHING"
_REMOVE_LABELS = "DELETE FROM task_labels WHERE (label, created_at, task_id) = (?, ?, ?)"
_SIGNAL = "INSERT INTO signals {values}"
LAST_SEQ = "(SELECT coalesce(max(seq), 0) FROM events WHERE events.task_id = tasks.task_id)"


def save(changes: list[Change]) -> Script[list[bool]]:
    """Says for each change whether it was accepted."""
    heads = yield from _heads({change.row.task_id for change in changes})
    accepted: list[bool] = []
    tasks: dict[str, Row] = {}
    events: list[Row] = []
    new_labels: list[Row] = []
    old_labels: list[Row] = []
    signals: list[Row] = []
    parents: list[Row] = []
    messages: list[outbox.Message] = []
    for change in changes:
        row = change.row
        head = heads.get(row.task_id) or heads.setdefault(row.task_id, _Head())
        accepted.append(row.revision == head.revision + 1 and head.finished_at is None)
        if accepted[-1] and change.precondition:
            accepted[-1] = yield from change.precondition.script()
        if not accepted[-1]:
            continue
        for rider in change.consequences:
            yield from rider.script()
        tasks[row.task_id] = row
        events += _numbered(row.task_id, head, change.events)
        for label in change.new_labels:
            new_labels.append((label, row.created_at, row.task_id))
        for label in change.old_labels:
            old_labels.append((label, row.created_at, row.task_id))
        messages += change.messages
        if head.owner not in (None, change.router_id):
            signals.append((head.owner, row.task_id))
        if row.parent_task_id:
            parents.append((row.parent_task_id, change.router_id))
        head.revision, head.owner, head.finished_at = row.revision, row.owner, row.finished_at
    yield SqlValues(_PUT_TASKS, list(tasks.values()))
    yield SqlValues(_ADD_EVENTS, events)
    yield SqlValues(_ADD_LABELS, new_labels)
    yield SqlValues(_REMOVE_LABELS, old_labels)
    yield SqlValues(_SIGNAL, signals)
    yield from routers.signal_owners(parents)
    yield from outbox.add(messages)
    return accepted


def add_notes(batch: list[Notes]) -> Script[list[None]]:
    """Nothing follows a task's last event. Notes past a limit give way to one marker.

    Streamed text is bounded by its size alone, as it comes in many small pieces.
    """
    task_ids = {notes.task_id for notes in batch}
    heads = yield from _heads(task_ids)
    rows = yield Sql("SELECT * FROM note_totals WHERE task_id IN ?", [list(task_ids)])
    totals = {row[0]: (row[1], row[2]) for row in rows}
    events: list[Row] = []
    for task_id, given, max_events, max_bytes in batch:
        if (head := heads.get(task_id)) is None or head.finished_at is not None:
            continue
        texts, size = totals.get(task_id, (0, 0))
        kept, count = [], head.last_seq - texts
        for event in given:
            is_counted = event.type != "text"
            if size > max_bytes or (is_counted and count > max_events):
                continue
            count, size = count + is_counted, size + len(event.data) + _BYTES_PER_EVENT
            if size > max_bytes or (is_counted and count > max_events):
                limit = b"max_note_bytes" if size > max_bytes else b"max_events"
                event = event._replace(type="truncated", data=b'{"limit":"limits.%b"}' % limit)
            kept.append(event)
        events += _numbered(task_id, head, kept)
        totals[task_id] = head.last_seq - count, size
    yield SqlValues(_ADD_EVENTS, events)
    yield SqlValues(_PUT_TOTALS, [(task_id, *each) for task_id, each in totals.items()])
    return [None] * len(batch)


def remind(batch: list[Reminder]) -> Script[list[None]]:
    yield from routers.signal_owners(batch)
    return [None] * len(batch)


def are_unchanged(revisions: dict[str, int]) -> Script[bool]:
    heads = yield from _heads(set(revisions))
    return {task_id: head.revision for task_id, head in heads.items()} == revisions


def amend(task_id: str, record: bytes) -> Script[None]:
    """The one write that a finished task takes. Its state stays as it is."""
    yield Sql(
        "UPDATE tasks SET record = ?, revision = revision + 1 WHERE task_id = ?", (record, task_id)
    )


def delete(task_ids: list[str], labels: Sequence[tuple[str, float, str]]) -> Script[None]:
    for table in ("tasks", "events", "note_totals", "operations"):
        yield Sql(f"DELETE FROM {table} WHERE task_id IN ?", [task_ids])
    yield SqlValues(_REMOVE_LABELS, labels)


def _heads(task_ids: set[str]) -> Script[dict[str, _Head]]:
    rows = yield Sql(
        f"""SELECT task_id, revision, owner, finished_at, {LAST_SEQ}
            FROM tasks WHERE task_id IN ?""",
        [list(task_ids)],
    )
    return {row[0]: _Head(*row[1:]) for row in rows}


def _numbered(task_id: str, head: _Head, events: Sequence[EventRow]) -> list[Row]:
    first, head.last_seq = head.last_seq + 1, head.last_seq + len(events)
    return [(task_id, seq, *event) for seq, event in enumerate(events, first)]
