"""The full-text index of tasks and of calls: FTS5 on SQLite, and GIN on PostgreSQL.

A record's row holds the digests of its terms, and is written in the record's own commit. Indexing
in the background would need a queue that costs as much, and could bring erased words back.

A listing wants the newest hits, and a common word has a million. FTS5 gives hits in the order of
their rowids, so a rowid is a time. GIN gives them in no order, so it is asked only for what a short
walk by age has not found.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from agent_reach.protocol import codec
from agent_reach_router.journal import words
from agent_reach_router.journal.pages import Walk, joined
from agent_reach_router.journal.records import Table
from agent_reach_router.journal.script import Row, Script, Sql, is_sqlite

TABLES = "task_terms", "call_terms"
# A rowid is the tick in which its record was made, and below that a number within the tick.
_TICKS_PER_SEC = 1024
_ROWIDS_PER_TICK = 1 << 20
_SHORT_WALK = 10_000
_MAX_TERMS = 16  # more would hardly narrow the hits, which are checked in any case


def create(table: Table) -> Script[None]:
    noun = table.noun
    if (yield from is_sqlite()):
        columns = f"created_at UNINDEXED, {noun}_id UNINDEXED, terms"
        options = "tokenize = ascii, detail = none, columnsize = 0"
        yield Sql(f"CREATE VIRTUAL TABLE {noun}_terms USING fts5({columns}, {options})")
        return
    yield Sql(
        f"""CREATE TABLE {noun}_terms (created_at DOUBLE PRECISION, {noun}_id TEXT,
                terms TEXT NOT NULL, PRIMARY KEY (created_at, {noun}_id))"""
    )
    # Each search reads all that is pending, and some commit has to merge it.
    yield Sql(
        f"""CREATE INDEX {noun}s_by_term ON {noun}_terms USING gin (string_to_array(terms, ' '))
            WITH (gin_pending_list_limit = 512)"""
    )


def put(table: Table, digests: Mapping[str, str], known: Collection[str] = ()) -> Script[None]:
    """Index records that have been written, by their ids. `known` ones may be indexed already."""
    if not digests:
        return
    if known:
        yield from remove(table, known)
    noun, its_id, given = table.noun, f"{table.noun}_id", codec.to_json(digests).decode()
    if not (yield from is_sqlite()):
        yield Sql(
            f"""INSERT INTO {noun}_terms
                SELECT (SELECT created_at FROM {noun}s WHERE {its_id} = key), key, value
                FROM json_each_text(?::text::json)""",
            [given],
        )
        return
    # One statement, in rising order: FTS5 writes a segment for each, and for each step back.
    yield Sql(
        f"""INSERT INTO {noun}_terms (rowid, created_at, {its_id}, terms)
            SELECT coalesce((SELECT max(id) FROM {noun}_terms_content WHERE id {_in_tick("it")}),
                            {_tick("it")}) + row_number() OVER (ORDER BY created_at),
                   created_at, {its_id}, value
            FROM json_each(?) CROSS JOIN {noun}s it ON {its_id} = key ORDER BY 1""",
        [given],
    )


def remove(table: Table, ids: Collection[str]) -> Script[None]:
    """While the records' own rows are still there."""
    noun, its_id = table.noun, f"{table.noun}_id"
    if (yield from is_sqlite()):
        rows = f"""rowid IN (SELECT also.rowid FROM {noun}s it CROSS JOIN {noun}_terms also
                             WHERE it.{its_id} IN ? AND also.{its_id} = it.{its_id}
                             AND also.rowid {_in_tick("it")})"""
    else:
        key = f"created_at, {its_id}"
        rows = f"({key}) IN (SELECT {key} FROM {noun}s WHERE {its_id} IN ?)"
    yield Sql(f"DELETE FROM {noun}_terms WHERE {rows}", [list(ids)])


class HasTerms(NamedTuple):
    """A filter. It may let through a few records that lack a term."""

    table: Table
    terms: Collection[str]

    def lead(self, walk: Walk) -> Script[list[Row]]:
        return (yield from (self._by_fts5 if (yield from is_sqlite()) else self._by_gin)(walk))

    def test(self, walk: Walk) -> Script[Sql]:
        near = f"also.rowid {_in_tick('walked')} AND" if (yield from is_sqlite()) else ""
        has, params = self._in_row
        select = f"SELECT 1 FROM {self._name} also WHERE {near} {walk.same_row} AND {has}"
        return Sql(f"EXISTS ({select})", params)

    @property
    def _name(self) -> str:
        return f"{self.table.noun}_terms"

    @property
    def _digests(self) -> list[str]:
        longest_first = sorted(self.terms, key=lambda each: (-len(each), each))
        return words.digests(longest_first[:_MAX_TERMS]).split()

    @property
    def _in_row(self) -> Sql:
        return joined("AND", [Sql("terms LIKE ?", [f"%{each}%"]) for each in self._digests])

    def _by_fts5(self, walk: Walk) -> Script[list[Row]]:
        """Within a tick, rowids are in no order. So the tick in which a page ends is read whole."""
        since, until, beyond, oldest_first = walk.window
        starts, ends = [since or 0], [until or 2**32]
        if beyond:
            (starts if oldest_first else ends).append(beyond.created_at)

        def hits(start: float, end: float) -> Sql:
            first, last = (int(min(max(it, 0), 2**32) * _TICKS_PER_SEC) for it in (start, end))
            return Sql(
                f"""(SELECT rowid AS place, created_at, {walk.id_column} FROM {self._name}(?)
                     WHERE rowid BETWEEN ? AND ?)""",
                [
                    " ".join(self._digests),
                    first * _ROWIDS_PER_TICK,
                    (last + 1) * _ROWIDS_PER_TICK - 1,
                ],
            )

        order = f"place {walk.window.direction}"
        rows = yield from walk.over(hits(max(starts), min(ends)), order=order)
        if len(rows) == walk.limit and not walk.offset:
            rows += yield from walk.over(hits(rows[-1][1], rows[-1][1]))
        return rows

    def _by_gin(self, walk: Walk) -> Script[list[Row]]:
        table, (bounds, within) = self._name, joined("AND", walk.bounds)
        nearest = (
            f"(SELECT * FROM {table} WHERE {bounds} ORDER BY {walk.order} LIMIT {_SHORT_WALK})"
        )
        rows = yield from walk.over(Sql(nearest, within), self._in_row)
        if len(rows) == walk.limit:
            return rows
        # The first OFFSET keeps the planner from the index by age, and the second sorts only once.
        hits = f"""(SELECT * FROM (SELECT created_at, {walk.id_column} FROM {table}
                                   WHERE string_to_array(terms, ' ') @> ? OFFSET 0) hits
                    WHERE {bounds} ORDER BY {walk.order} OFFSET 0)"""
        return (yield from walk.over(Sql(hits, [self._digests, *within])))


def _tick(row: str) -> str:
    return f"CAST({row}.created_at * {_TICKS_PER_SEC} AS INTEGER) * {_ROWIDS_PER_TICK}"


def _in_tick(row: str) -> str:
    return f"BETWEEN {_tick(row)} AND {_tick(row)} + {_ROWIDS_PER_TICK - 1}"
