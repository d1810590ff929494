"""Which instances have dialled which router. Each router writes only its own rows."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from agent_reach_router.journal.routers import LIVE_ROUTERS
from agent_reach_router.journal.script import Script, Sql, SqlValues


class Roster(NamedTuple):
    mark: str
    connected_at: dict[str, float]  # by instance_id, on the database's clock


def publish(
    router_id: str, mark: str, changed: Collection[str] | None, connected: Collection[str]
) -> Script[None]:
    """Bring the rows of the `changed` instances, or else all, into line with `connected`."""
    if changed is None:
        yield Sql("DELETE FROM connections WHERE router_id = ?", (router_id,))
    else:
        remove = "DELETE FROM connections WHERE router_id = ? AND instance_id = ?"
        yield SqlValues(remove, [(router_id, each) for each in changed])
    [(now,)] = yield Sql("SELECT unix_now()")
    yield SqlValues("INSERT INTO connections {values}", [(router_id, it, now) for it in connected])
    yield Sql(
        """INSERT INTO connection_marks VALUES (?, ?)
           ON CONFLICT (router_id) DO UPDATE SET mark = excluded.mark""",
        (router_id, mark),
    )


def rosters(known: Mapping[str, Roster]) -> Script[dict[str, Roster]]:
    """Of the live routers. Only those that differ from `known` are read."""
    found = {}
    marks = yield Sql(f"SELECT * FROM connection_marks WHERE router_id IN ({LIVE_ROUTERS})")
    for router_id, mark in marks:
        if (roster := known.get(router_id)) is None or roster.mark != mark:
            select = "SELECT instance_id, connected_at FROM connections WHERE router_id = ?"
            roster = Roster(mark, {row[0]: row[1] for row in (yield Sql(select, (router_id,)))})
        found[router_id] = roster
    return found
