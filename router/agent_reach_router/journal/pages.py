"""Reading a bounded part of a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from agent_reach_router.journal.script import MAX_BATCH, Row, Script, Sql

# A page ends early once it holds this much, so that large records cannot exhaust memory.
PAGE_BYTES = 8 * 1024 * 1024
_PROBE_ROWS = 1000
_FEW_IDS = 5000
SIZE = "length(record) + value_bytes"


class Position(NamedTuple):
    """A row's place in a listing."""

    created_at: float
    id: str


class Window(NamedTuple):
    """A stretch of time, and the direction in which it is read."""

    since: float | None = None
    until: float | None = None  # which is not a part of it
    beyond: Position | None = None  # where the last page ended
    oldest_first: bool = False

    @property
    def direction(self) -> str:
        return "ASC" if self.oldest_first else "DESC"


class Walk(NamedTuple):
    """What is asked of the filter that leads. It names its rows `walked`."""

    table: str
    id_column: str
    window: Window
    limit: int
    offset: int = 0
    also: Sequence[Sql] = ()  # the other filters' tests
    is_probe: bool = False  # it needs no sizes, and only roughly the right order

    @property
    def same_row(self) -> str:
        its_id = self.id_column
        return f"also.created_at = walked.created_at AND also.{its_id} = walked.{its_id}"

    @property
    def order(self) -> str:
        return f"created_at {self.window.direction}, {self.id_column} {self.window.direction}"

    @property
    def bounds(self) -> list[Sql]:
        since, until, beyond, oldest_first = self.window
        tests = [Sql("created_at >= ?", [since])] if since is not None else []
        tests += [Sql("created_at < ?", [until])] if until is not None else []
        past = f"(created_at, {self.id_column}) {'>' if oldest_first else '<'} (?, ?)"
        return [*tests, Sql(past, beyond)] if beyond else tests

    def over(self, source: Sql, *tests: Sql, order: str = "") -> Script[list[Row]]:
        """Each row has its record's size, and its position."""
        its_id, where = self.id_column, joined("AND", [*tests, *self.bounds, *self.also])
        size = f"(SELECT {SIZE} FROM {self.table} WHERE {its_id} = walked.{its_id})"
        return (
            yield Sql(
                f"""SELECT {"0" if self.is_probe else size}, created_at, {its_id}
                    FROM {source.text} walked WHERE {where.text}
                    ORDER BY {order or self.order} LIMIT ? OFFSET ?""",
                [*source.params, *where.params, self.limit, self.offset],
            )
        )


class Filter(Protocol):
    """Of several, the rarest leads, and each of its rows is put to the others' tests."""

    def lead(self, walk: Walk) -> Script[list[Row]]: ...

    def test(self, walk: Walk) -> Script[Sql]: ...


class Where(NamedTuple):
    """The rows of a table that meet a condition. An index should hold them in order of age."""

    table: str
    condition: str
    params: Row = ()

    def lead(self, walk: Walk) -> Script[list[Row]]:
        return walk.over(Sql(self.table), Sql(self.condition, self.params))

    def test(self, walk: Walk) -> Script[Sql]:
        yield from ()
        select = f"SELECT 1 FROM {self.table} also WHERE {self.condition} AND {walk.same_row}"
        return Sql(f"EXISTS ({select})", self.params)


class IdStart(NamedTuple):
    """A few such ids are looked up and sorted. Many are met sooner on a walk by age."""

    start: str

    def lead(self, walk: Walk) -> Script[list[Row]]:
        its_id = walk.id_column
        few = f"FROM {walk.table} WHERE {its_id} >= ? AND {its_id} < ? ORDER BY {its_id} LIMIT ?"
        ends = self.start, f"{self.start}~", _FEW_IDS  # ids have no character that sorts later
        [(count,)] = yield Sql(f"SELECT count(*) FROM (SELECT 1 {few}) few", ends)
        if count < _FEW_IDS:
            return (yield from walk.over(Sql(f"(SELECT created_at, {its_id} {few})", ends)))
        return (yield from walk.over(Sql(walk.table), (yield from self.test(walk))))

    def test(self, walk: Walk) -> Script[Sql]:
        yield from ()
        return Sql(f"substr(walked.{walk.id_column}, 1, ?) = ?", [len(self.start), self.start])


# A row passes if it passes any of these.
AnyOf = Sequence[Filter]


def page(
    table: str, id_column: str, filters: list[AnyOf], window: Window, limit: int
) -> Script[tuple[list[Position], Position | None]]:
    """The rows that pass every filter, in the window's order, and where the next page starts."""
    if not all(filters):
        return [], None
    walk, tests = Walk(table, id_column, window, limit + 1), []
    leaders, *others = (yield from _rarest_first(filters, walk)) or [[Where(table, "TRUE")]]
    for any_of in others:
        its_tests = []
        for each in any_of:
            its_tests.append((yield from each.test(walk)))
        tests.append(joined("OR", its_tests))
    sizes: dict[Position, int] = {}
    for leader in leaders:
        rows = yield from leader.lead(walk._replace(also=tests))
        sizes.update((Position(*row[1:]), row[0] or 0) for row in rows)
    found = [(sizes[each], each) for each in sorted(sizes, reverse=not window.oldest_first)]
    shown = [row[1] for row in within_page(found, limit)]
    return shown, shown[-1] if len(found) > len(shown) else None


def _rarest_first(filters: list[AnyOf], walk: Walk) -> Script[list[AnyOf]]:
    """SQLite does not know which value is rare. It is the one whose rows reach furthest."""
    if len(filters) < 2:
        return filters
    probe = walk._replace(limit=1, offset=_PROBE_ROWS, is_probe=True)
    sign = -1 if walk.window.oldest_first else 1
    reaches = []
    for any_of in filters:
        ends = []
        for each in any_of:
            ends += [sign * row[1] for row in (yield from each.lead(probe))]
        reaches.append(max(ends, default=float("-inf")))
    return [filters[each] for each in sorted(range(len(filters)), key=reaches.__getitem__)]


def in_states(table: str, states: Sequence[str], usual: str) -> AnyOf:
    """The index by state leaves out the usual one, and serves only a query that says so again."""
    return [
        Where(table, "state = ?" if each == usual else f"state = ? AND state <> '{usual}'", [each])
        for each in dict.fromkeys(states)
    ]


def joined(operator: str, tests: Sequence[Sql]) -> Sql:
    text = f" {operator} ".join(each.text for each in tests) or "TRUE"
    return Sql(f"({text})", [value for each in tests for value in each.params])


def first_column(select: str, *params: Any) -> Script[list[str]]:
    rows = yield Sql(f"{select} LIMIT {MAX_BATCH}", params)
    return [row[0] for row in rows]


def within_page(rows: Sequence[Row], limit: int) -> list[Row]:
    """Each row starts with its size."""
    total = 0
    for count, row in enumerate(rows[:limit], 1):
        total += row[0]
        if total >= PAGE_BYTES:
            return [*rows[:count]]
    return [*rows[:limit]]
