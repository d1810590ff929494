"""Those who wait for a record to change."""

from collections.abc import KeysView
from typing import Generic, Self, TypeVar

from agent_reach.net.wakeup import Wakeup

T = TypeVar("T")


class Watch(Generic[T]):
    """It is woken for the length of a `with` block."""

    __slots__ = ("_all", "_id", "every_event", "stored", "wakeup")

    def __init__(
        self, watches: dict[str, list["Watch[T]"]], its_id: str, every_event: bool
    ) -> None:
        self.every_event = every_event  # or only when the record's state changes
        self.wakeup = Wakeup()
        self.stored: T | None = None  # handed over with a wake-up, to save a read
        self._all = watches
        self._id = its_id

    def __enter__(self) -> Self:
        self._all.setdefault(self._id, []).append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._all[self._id].remove(self)
        if not self._all[self._id]:
            del self._all[self._id]


class Watchers(Generic[T]):
    def __init__(self) -> None:
        self.closing = False
        self._watches: dict[str, list[Watch[T]]] = {}

    @property
    def ids(self) -> KeysView[str]:
        return self._watches.keys()

    def watch(self, its_id: str, *, every_event: bool) -> Watch[T]:
        return Watch(self._watches, its_id, every_event)

    def is_streamed(self, its_id: str) -> bool:
        return any(watch.every_event for watch in self._watches[its_id])

    def notify_streams(self, its_id: str) -> None:
        for watch in self._watches.get(its_id, ()):
            if watch.every_event:
                watch.wakeup.set()

    def notify(self, its_id: str, stored: T | None = None) -> None:
        for watch in self._watches.get(its_id, ()):
            watch.stored = stored
            watch.wakeup.set()

    def close(self) -> None:
        self.closing = True
        for its_id in self._watches:
            self.notify(its_id)
