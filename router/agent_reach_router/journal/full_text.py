"""The full-text index of tasks and of calls: FTS5 on SQLite, and GIN on PostgreSQL.

A record's row holds the digests of its terms, and is written in the record's own commit. Indexing
in the background would need a queue that costs as much, and could bring erased words back.

GIN keeps new rows in a pending list, and merges them in bulk. FTS5 has none, and would write a
segment for each commit, which costs twice as much. So on SQLite the table is that list, and a
trigger moves its rows into FTS5 when it is full.

A listing wants the newest hits, and a common word has a million. FTS5 gives hits in the order of
their rowids, so a rowid is a time. GIN gives them in no order, so each row has its day as a term,
and GIN is asked for a day at a time.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from agent_reach_router.journal import words
from agent_reach_router.journal.pages import Position, Walk, joined
from agent_reach_router.journal.records import Table
from agent_reach_router.journal.script import Row, Script, Sql, SqlValues, is_sqlite

TABLES = "task_terms", "call_terms"
# A rowid is the tick in which its record was made, and below that a number within the tick.
_TICKS_PER_SEC = 1024
_ROWIDS_PER_TICK = 1 << 20
_PENDING_ROWS = 512
_SHORT_WALK = 2000
_DAY_SEC = 86400
_GIN_TERMS = f"(string_to_array(terms, ' ') || floor(created_at / {_DAY_SEC})::bigint::text)"
_MAX_TERMS = 16  # more would hardly narrow the hits, which are checked in any case


def create(table: Table) -> Script[None]:
    name, its_id = f"{table.noun}_terms", f"{table.noun}_id"
    yield Sql(
        f"""CREATE TABLE {name} (created_at DOUBLE PRECISION, {its_id} TEXT, terms TEXT NOT NULL,
                                 PRIMARY KEY (created_at, {its_id}))"""
    )
    if not (yield from is_sqlite()):
        # Each search reads all that is pending, and some commit has to merge it.
        yield Sql(
            f"""CREATE INDEX {name}_index ON {name} USING gin ({_GIN_TERMS})
                WITH (gin_pending_list_limit = 256)"""
        )
        return
    yield Sql(
        f"""CREATE VIRTUAL TABLE {name}_index USING fts5(created_at UNINDEXED, {its_id} UNINDEXED,
                terms, tokenize = ascii, detail = none, columnsize = 0)"""
    )
    # In rising order, as FTS5 begins a new segment at each step back.
    last_in_tick = f"SELECT max(id) FROM {name}_index_content WHERE id {_in_tick('it')}"
    yield Sql(
        f"""CREATE TRIGGER merge_{name} AFTER INSERT ON {name} WHEN new.rowid >= {_PENDING_ROWS}
            BEGIN
                INSERT INTO {name}_index (rowid, created_at, {its_id}, terms)
                SELECT coalesce(({last_in_tick}), {_tick("it")}) + it.rowid, * FROM {name} it
                ORDER BY 1;
                DELETE FROM {name};
            END"""
    )


def put(table: Table, rows: Sequence[Row], known: Collection[str] = ()) -> Script[None]:
    """Each row is a record's time, id and digests. The `known` ids may be indexed already."""
    if known:
        yield from remove(table, known)
    yield SqlValues(f"INSERT INTO {table.noun}_terms {{values}}", rows)


def remove(table: Table, ids: Collection[str]) -> Script[None]:
    """While the records' own rows are still there."""
    noun, key = table.noun, f"created_at, {table.noun}_id"
    records = f"SELECT {key} FROM {noun}s WHERE {noun}_id IN ?"
    yield Sql(f"DELETE FROM {noun}_terms WHERE ({key}) IN ({records})", [list(ids)])
    if (yield from is_sqlite()):
        yield Sql(
            f"""DELETE FROM {noun}_terms_index WHERE rowid IN (
                    SELECT also.rowid FROM ({records}) it CROSS JOIN {noun}_terms_index also
                    WHERE also.rowid {_in_tick("it")} AND also.{noun}_id = it.{noun}_id)""",
            [list(ids)],
        )


def all_rows_in_sqlite(name: str) -> str:
    return f"SELECT * FROM {name}_index UNION ALL SELECT * FROM {name}"


class HasTerms(NamedTuple):
    """A filter. It may let through a few records that lack a term."""

    table: Table
    terms: Collection[str]

    def lead(self, walk: Walk) -> Script[list[Row]]:
        return (yield from (self._by_fts5 if (yield from is_sqlite()) else self._by_gin)(walk))

    def test(self, walk: Walk) -> Script[Sql]:
        has, params = self._in_row
        places = {self._name: "TRUE"}
        if (yield from is_sqlite()):
            places[f"{self._name}_index"] = f"also.rowid {_in_tick('walked')}"
        selects = (
            f"SELECT 1 FROM {name} also WHERE {near} AND {walk.same_row} AND {has}"
            for name, near in places.items()
        )
        return joined("OR", [Sql(f"EXISTS ({each})", params) for each in selects])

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
                f"""(SELECT rowid AS place, created_at, {walk.id_column} FROM {self._name}_index(?)
                     WHERE rowid BETWEEN ? AND ?)""",
                [
                    " ".join(self._digests),
                    first * _ROWIDS_PER_TICK,
                    (last + 1) * _ROWIDS_PER_TICK - 1,
                ],
            )

        order = f"place {walk.window.direction}"
        rows = yield from walk.over(hits(max(starts), min(ends)), order=order)
        if len(rows) == walk.limit and not walk.is_probe:
            rows += yield from walk.over(hits(rows[-1][1], rows[-1][1]))
        return rows + (yield from walk.over(Sql(self._name), self._in_row))

    def _by_gin(self, walk: Walk) -> Script[list[Row]]:
        """A common word is met on a short walk by age, and a rare one takes a single look-up."""
        rows = yield from walk.over(self._nearest(walk, _SHORT_WALK), self._in_row)
        if len(rows) == walk.limit:
            return rows
        wanted, (hits, params) = walk.offset + walk.limit, self._hits(walk)
        [(count,)] = yield Sql(f"SELECT count(*) FROM ({hits} LIMIT ?) few", [*params, 2 * wanted])
        if count < 2 * wanted:
            return (yield from walk.over(self._sorted(walk)))
        return (yield from self._day_by_day(walk._replace(limit=wanted, offset=0)))[walk.offset :]

    def _day_by_day(self, walk: Walk) -> Script[list[Row]]:
        rows: list[Row] = []
        while len(rows) < walk.limit:
            nearest, params = self._nearest(walk, 1)
            if not (ahead := (yield Sql(f"SELECT created_at FROM {nearest} it", params))):
                break
            day, window = int(ahead[0][0] // _DAY_SEC), walk.window
            rest = walk._replace(limit=walk.limit - len(rows))
            rows += yield from rest.over(self._sorted(walk, str(day)))
            edge = Position((day + window.oldest_first) * _DAY_SEC, "")
            walk = walk._replace(window=window._replace(beyond=edge))
        return rows

    def _nearest(self, walk: Walk, count: int) -> Sql:
        bounds, params = joined("AND", walk.bounds)
        select = f"SELECT * FROM {self._name} WHERE {bounds} ORDER BY {walk.order} LIMIT {count}"
        return Sql(f"({select})", params)

    def _hits(self, walk: Walk, *day: str) -> Sql:
        select = f"SELECT created_at, {walk.id_column} FROM {self._name} WHERE {_GIN_TERMS} @> ?"
        return Sql(select, [[*self._digests, *day]])

    def _sorted(self, walk: Walk, *day: str) -> Sql:
        """The OFFSET keeps the planner from the index by age. Others' tests come after the sort."""
        (hits, terms), (bounds, params) = self._hits(walk, *day), joined("AND", walk.bounds)
        select = f"SELECT * FROM ({hits} OFFSET 0) hits WHERE {bounds} ORDER BY {walk.order}"
        most = None if walk.also else walk.offset + walk.limit
        return Sql(f"({select} LIMIT ?)", [*terms, *params, most])


def _tick(row: str) -> str:
    return f"CAST({row}.created_at * {_TICKS_PER_SEC} AS INTEGER) * {_ROWIDS_PER_TICK}"


def _in_tick(row: str) -> str:
    return f"BETWEEN {_tick(row)} AND {_tick(row)} + {_ROWIDS_PER_TICK - 1}"
