"""The records that a search finds for whoever asks: a page of them, all of them, or their causes.

The journal's indexes only propose. Whatever a mask or a role could hide is checked against the
record as the asker is shown it, so neither a hit, a count nor a cursor tells of anything hidden.

The index does not know the order of words, so it also proposes near misses, which have a phrase's
words apart. A request stops after so many. Only those count whose words the asker can see.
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
from agent_reach_router.journal.words import Phrases, terms_of

R = TypeVar("R", TaskRecord, CallRecord)

MAX_GROUPED = 10_000  # records that are looked at for their causes
MAX_MISSES = 1000  # for one page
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
        found, rest = await self._take(window, limit)
        if is_back and not (found or rest):  # all have gone since the cursor was given out
            return await self.page(None, limit)
        # With nothing found, the way back begins just before the record that the cursor names.
        edge = start and start._replace(id=f"{start.id}~" if is_back else "")
        behind = start and (self._position(found[0]) if found else edge)
        older, newer = (behind, rest) if is_back else (rest, behind)
        previous = f"{BACKWARDS}{cursor_of(newer)}" if newer else UNSET
        return TwoWayPage(found[::-1] if is_back else found, cursor_of(older), previous)

    def examine(self, *, oldest_first: bool = False) -> AsyncIterator[tuple[R, bool]]:
        """Matches, with True, and near misses. Large values are read only to look for words."""
        window = self._window._replace(oldest_first=oldest_first)
        return self._examine(window, MAX_BATCH, whole=bool(self._q))

    async def causes(self) -> Causes:
        groups: dict[str, Cause] = {}
        given, examined, total, is_complete = msgspec.to_builtins(self.search), 0, 0, True
        async for record, is_match in self.examine():
            if (examined := examined + 1) > MAX_GROUPED:
                is_complete = False
                break
            if not is_match or (failure := self._failure(record)) is None:
                continue
            total, cause, at = total + 1, failure.cause, failure.at or record.created_at
            if known := groups.get(cause):
                first, last = min(known.first_at, at), max(known.last_at, at)
                groups[cause] = replace(known, count=known.count + 1, first_at=first, last_at=last)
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

    def _passes(self, record: R) -> bool:
        """The filters other than words."""
        if not (cause := self.search.cause):
            return True
        failure = self._failure(record)
        return failure is not None and failure.cause == cause

    async def _take(self, window: Window, limit: int) -> tuple[list[R], Position | None]:
        """And where the rest starts, if there may be more."""
        found: list[R] = []
        size = misses = 0
        async for record, is_match in self._examine(window, limit + 1, whole=True):
            if not is_match:
                if (misses := misses + 1) == MAX_MISSES:
                    return found, self._position(record)
            elif len(found) == limit or size >= PAGE_BYTES:
                return found, self._position(found[-1])
            else:
                found.append(record)
                size += len(codec.to_json(record))
        return found, None

    async def _examine(
        self, window: Window, step: int, *, whole: bool
    ) -> AsyncIterator[tuple[R, bool]]:
        """Each step is a read of its own, so that a long search keeps no other waiting."""
        phrases = self._phrases
        while True:
            records, last = await self._read(window, step, whole=whole)
            for record in filter(self._passes, records):
                is_named = self.id_of(record).startswith(self._q)
                if is_named or phrases.are_in(texts := self._texts(record)):
                    yield record, True
                elif phrases.terms <= terms_of(" ".join(texts)):
                    yield record, False
            if last is None:
                return
            window, step = window._replace(beyond=last), min(2 * step, MAX_BATCH)

    def _position(self, record: R) -> Position:
        return Position(record.created_at.timestamp(), self.id_of(record))
