"""Those who wait for a task to change."""

import contextlib
from collections.abc import Iterator, KeysView
from dataclasses import dataclass, field

from agent_reach.net.bell import Bell
from agent_reach.protocol.tasks import TaskRecord


@dataclass(slots=True, eq=False)
class Watch:
    every_event: bool  # or only when the task comes to rest
    bell: Bell = field(default_factory=Bell)
    record: TaskRecord | None = None  # handed over with a ring, to save a read


class Watchers:
    def __init__(self) -> None:
        self.closing = False
        self._watches: dict[str, list[Watch]] = {}

    @property
    def task_ids(self) -> KeysView[str]:
        return self._watches.keys()

    @contextlib.contextmanager
    def watch(self, task_id: str, *, every_event: bool) -> Iterator[Watch]:
        watch = Watch(every_event)
        watches = self._watches.setdefault(task_id, [])
        watches.append(watch)
        try:
            yield watch
        finally:
            watches.remove(watch)
            if not watches:
                del self._watches[task_id]

    def is_streamed(self, task_id: str) -> bool:
        return any(watch.every_event for watch in self._watches[task_id])

    def moved(self, task_id: str) -> None:
        for watch in self._watches.get(task_id, ()):
            if watch.every_event:
                watch.bell.ring()

    def look_again(self, task_id: str, record: TaskRecord | None = None) -> None:
        for watch in self._watches.get(task_id, ()):
            watch.record = record
            watch.bell.ring()

    def close(self) -> None:
        self.closing = True
        for task_id in self._watches:
            self.look_again(task_id)
