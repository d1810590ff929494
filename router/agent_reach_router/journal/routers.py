"""Each router's one lease, on the database's clock, and the wake-ups that others leave for it."""

from collections.abc import Sequence

from agent_reach_router.journal.script import Row, Script, Sql, SqlValues

LIVE_ROUTERS = "SELECT router_id FROM routers WHERE expires_at > unix_now()"


def renew_lease(router_id: str, lease_sec: float) -> Script[None]:
    yield Sql(
        """INSERT INTO routers VALUES (?, unix_now() + ?)
           ON CONFLICT (router_id) DO UPDATE SET expires_at = excluded.expires_at""",
        (router_id, lease_sec),
    )


def shorten_leases(max_sec: float) -> Script[None]:
    """When the clock is put back, a dead router's lease would last for longer by the jump."""
    yield Sql(
        "UPDATE routers SET expires_at = unix_now() + ? WHERE expires_at > unix_now() + ?",
        (max_sec, max_sec),
    )


def forget_the_dead() -> Script[None]:
    """A router that was only frozen still needs its wake-ups later, so they stay a while."""
    yield Sql("DELETE FROM routers WHERE expires_at < unix_now() - 3600")
    for table in ("wakeups", "connections", "connection_marks"):
        yield Sql(f"DELETE FROM {table} WHERE router_id NOT IN (SELECT router_id FROM routers)")


def give_up_lease(router_id: str) -> Script[None]:
    yield Sql("DELETE FROM routers WHERE router_id = ?", (router_id,))


def leave_wakeups(rows: Sequence[Row]) -> Script[None]:
    """Each row is a router, and a task of its own that it must read again."""
    yield SqlValues("INSERT INTO wakeups {values}", rows)


def has_wakeups(router_id: str) -> Script[bool]:
    return bool((yield Sql("SELECT 1 FROM wakeups WHERE router_id = ? LIMIT 1", (router_id,))))


def take_wakeups(router_id: str) -> Script[set[str]]:
    rows = yield Sql("DELETE FROM wakeups WHERE router_id = ? RETURNING task_id", (router_id,))
    return {row[0] for row in rows}
