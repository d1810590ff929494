"""An attempt's notes on their way to the journal. They are committed in batches."""

import contextlib
import time

from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.hops import Note, join_text
from agent_reach.protocol.usage import UsageReport
from agent_reach_router.journal.task_writes import EventRow
from agent_reach_router.tasks.stored_task import StoredTask

BATCH_SEC = 0.05
# Only reached while the journal is away.
_MAX_NOTES = 100_000


def check(note: Note) -> Note:
    if note.type == "usage":
        codec.convert(note.data, UsageReport, "/data")
    return note


class NoteBuffer:
    __slots__ = ("_notes", "due_at", "last_at")

    def __init__(self) -> None:
        self.due_at: float | None = None  # monotonic
        self.last_at = 0.0
        self._notes: list[tuple[float, Note]] = []

    def add(self, note: Note) -> None:
        self.last_at = time.time()
        if len(self._notes) < _MAX_NOTES:
            with contextlib.suppress(InvalidRequest):  # a link cannot refuse a note
                self._notes.append((self.last_at, check(note)))
        self.due_at = self.due_at or time.monotonic() + BATCH_SEC

    def take(self, task: StoredTask) -> list[EventRow]:
        notes, self._notes, self.due_at = self._notes, [], None
        return [task.note(note.type, note.data, at) for at, note in join_text(notes)]
