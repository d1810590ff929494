"""What each router has done in each minute, and what waits at it. Each writes only its own rows."""

from collections.abc import Mapping

from agent_reach_router.journal.routers import LIVE_ROUTERS
from agent_reach_router.journal.script import Row, Script, Sql, SqlValues


def publish(
    router_id: str, minutes: Mapping[int, bytes], queues: bytes, first_kept: int
) -> Script[None]:
    """Totals and not increments, so it is safe to repeat."""
    if minutes:
        yield SqlValues(
            """INSERT INTO activity {values}
               ON CONFLICT (minute, router_id) DO UPDATE SET figures = excluded.figures""",
            [(minute, router_id, figures) for minute, figures in minutes.items()],
        )
    yield Sql(
        """INSERT INTO router_queues VALUES (?, ?)
           ON CONFLICT (router_id) DO UPDATE SET queues = excluded.queues""",
        (router_id, queues),
    )
    yield Sql("DELETE FROM activity WHERE minute < ?", (first_kept,))
    yield Sql("DELETE FROM router_queues WHERE router_id NOT IN (SELECT router_id FROM routers)")


def of_others(router_id: str, first_minute: int) -> Script[tuple[list[Row], list[bytes]]]:
    """Their minutes with the figures of each, and the queues of those that are alive."""
    minutes = yield Sql(
        "SELECT minute, figures FROM activity WHERE minute >= ? AND router_id <> ?",
        (first_minute, router_id),
    )
    queues = yield Sql(
        f"SELECT queues FROM router_queues WHERE router_id IN ({LIVE_ROUTERS}) AND router_id <> ?",
        (router_id,),
    )
    return minutes, [row[0] for row in queues]
