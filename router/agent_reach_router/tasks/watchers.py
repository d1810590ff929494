"""Those who wait for a task to change."""

from collections.abc import KeysView
from typing import Self

from agent_reach.net.wakeup import Wakeup
from agent_reach.protocol.tasks import TaskRecord


class Watch:
    """Its wakeup is rung for the length of a `with` block."""

    __slots__ = ("_all", "_task_id", "every_event", "record", "wakeup")

    def __init__(self, watches: dict[str, list["Watch"]], task_id: str, every_event: bool) -> None:
        self.every_event = every_event  # or only when the task comes to rest
        self.wakeup = Wakeup()
        self.record: TaskRecord | None = None  # handed over with a ring, to save a read
        self._all = watches
        self._task_id = task_id

    def __enter__(self) -> Self:
        self._all.setdefault(self._task_id, []).append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._all[self._task_id].remove(self)
        if not self._all[self._task_id]:
            del self._all[self._task_id]


class Watchers:
    def __init__(self) -> None:
        self.closing = False
        self._watches: dict[str, list[Watch]] = {}

    @property
    def task_ids(self) -> KeysView[str]:
        return self._watches.keys()

    def watch(self, task_id: str, *, every_event: bool) -> Watch:
        return Watch(self._watches, task_id, every_event)

    def is_streamed(self, task_id: str) -> bool:
        return any(watch.every_event for watch in self._watches[task_id])

    def moved(self, task_id: str) -> None:
        for watch in self._watches.get(task_id, ()):
            if watch.every_event:
                watch.wakeup.set()

    def look_again(self, task_id: str, record: TaskRecord | None = None) -> None:
        for watch in self._watches.get(task_id, ()):
            watch.record = record
            watch.wakeup.set()

    def close(self) -> None:
        self.closing = True
        for task_id in self._watches:
            self.look_again(task_id)
