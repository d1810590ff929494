"""The records that a search finds for whoever asks: a page of them, all of them, or their causes.

The journal's indexes only propose. Whatever a mask or a role could hide is checked against the
record as the asker is shown it, so neither a hit, a count nor a cursor tells of anything hidden.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Generic, TypeVar

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.search import Cause, Causes, Search, TwoWayPage
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_router.api.paging import BACKWARDS, cursor_of, position_of
from agent_reach_router.journal import searchable
from agent_reach_router.journal.full_text import HasTerms
from agent_reach_router.journal.pages import (
    PAGE_BYTES,
    AnyOf,
    Filter,
    IdStart,
    Position,
    Where,
    Window,
)
from agent_reach_router.journal.records import Table
from agent_reach_router.journal.script import MAX_BATCH
from agent_reach_router.journal.searchable import Failure
from agent_reach_router.journal.words import Phrases

R = TypeVar("R", TaskRecord, CallRecord)

MAX_FAILURES = 10_000  # that are grouped by cause
_MAX_CAUSES = 100
_ID = re.compile(r"[A-Za-z0-9._:-]+")


def each_of(given: Sequence[str]) -> Sequence[str]:
    """A filter in JSON may give one value without a list."""
    return [given] if isinstance(given, str) else given


class Listing(ABC, Generic[R]):
    table: Table

    def __init__(self, search: Search) -> None:
        self.search = search
        self._q = (search.q or "").strip()
        self._phrases = Phrases(self._q)
        since, until = (each.timestamp() if each else None for each in (search.since, search.until))
        self._window = Window(since, until)

    @abstractmethod
    async def _read(
        self, window: Window, limit: int, *, whole: bool
    ) -> tuple[list[R], Position | None]:
        """What the indexes propose, as it is shown, and where the rest starts."""

    @abstractmethod
    def id_of(self, record: R) -> str: ...

    @abstractmethod
    def _texts(self, record: R) -> list[str]: ...

    @abstractmethod
    def _failure(self, record: R) -> Failure | None: ...

    async def page(self, cursor: str | None, limit: int) -> TwoWayPage[R]:
        """Newest first, also when the cursor leads backwards."""
        is_back = cursor is not None and cursor.startswith(BACKWARDS)
        start = position_of(cursor and cursor.removeprefix(BACKWARDS))
        window = self._window._replace(beyond=start, oldest_first=is_back)
        found, has_more = await self._take(window, limit)
        if is_back:
            found.reverse()
        if not found:  # all have gone since the cursor was given out
            back = start and f"{BACKWARDS}{cursor_of(start._replace(id=''))}"
            return await self.page(None, limit) if is_back else TwoWayPage([], None, back or UNSET)
        has_newer, has_older = (has_more, True) if is_back else (start is not None, has_more)
        first, last = (cursor_of(self._position(each)) for each in (found[0], found[-1]))
        return TwoWayPage(
            found, last if has_older else None, f"{BACKWARDS}{first}" if has_newer else UNSET
        )

    def all(self, *, oldest_first: bool = False) -> AsyncIterator[R]:
        """Without their large values, unless words are looked for."""
        window = self._window._replace(oldest_first=oldest_first)
        return self._matches(window, MAX_BATCH, whole=bool(self._q))

    async def causes(self) -> Causes:
        groups: dict[str, Cause] = {}
        given, total, is_complete = msgspec.to_builtins(self.search), 0, True
        async for record in self.all():
            if (failure := self._failure(record)) is None:
                continue
            if total == MAX_FAILURES:
                is_complete = False
                break
            total, cause, at = total + 1, failure.cause, record.created_at
            if known := groups.get(cause):
                groups[cause] = replace(known, count=known.count + 1, first_at=at)
            else:
                what = failure.where, failure.error.code, failure.pattern
                its_own = given | {"cause": cause}
                groups[cause] = Cause(cause, 1, *what, at, at, self.id_of(record), its_own)
        largest = sorted(groups.values(), key=lambda each: -each.count)[:_MAX_CAUSES]
        return Causes(largest, total, is_complete)

    def _filters(self, *terms: str) -> list[AnyOf]:
        """Those that tasks and calls share. `terms` are further ones that a record must have."""
        search, noun = self.search, self.table.noun
        filters: list[AnyOf] = []
        if search.id is not None:
            filters.append([Where(f"{noun}s", f"{noun}_id IN ?", [search.id])])
        if self._q:
            by_id: list[Filter] = [IdStart(self._q)] if _ID.fullmatch(self._q) else []
            words = self._phrases.terms
            filters.append([HasTerms(self.table, words), *by_id] if words else by_id)
        if search.cause:
            terms += (searchable.cause_term(search.cause),)
        return [*filters, [HasTerms(self.table, terms)]] if terms else filters

    def _is_match(self, record: R) -> bool:
        if cause := self.search.cause:
            failure = self._failure(record)
            if failure is None or failure.cause != cause:
                return False
        return self.id_of(record).startswith(self._q) or self._phrases.are_in(self._texts(record))

    async def _take(self, window: Window, limit: int) -> tuple[list[R], bool]:
        found: list[R] = []
        size = 0
        async for record in self._matches(window, limit + 1, whole=True):
            if len(found) == limit or size >= PAGE_BYTES:
                return found, True
            found.append(record)
            size += len(codec.to_json(record))
        return found, False

    async def _matches(self, window: Window, step: int, *, whole: bool) -> AsyncIterator[R]:
        """Each step is a read of its own, so that a long search keeps no other waiting."""
        while True:
            records, last = await self._read(window, step, whole=whole)
            for record in filter(self._is_match, records):
                yield record
            if last is None:
                return
            window, step = window._replace(beyond=last), min(2 * step, MAX_BATCH)

    def _position(self, record: R) -> Position:
        return Position(record.created_at.timestamp(), self.id_of(record))
