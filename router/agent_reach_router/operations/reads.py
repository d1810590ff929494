"""The reads that a hop's model has made as tools. Each has a name, under which it is replayed.

An attempt's n-th equal read takes the name of the n-th before, and any further one a new name. So a
retry shows its model what it saw, and polling sees fresh data.
"""

from agent_reach_router.journal.script import Script, Sql
from agent_reach_router.operations import table
from agent_reach_router.operations.operation import Operation
from agent_reach_router.operations.side_effects import Level

_PREFIX = "read "
_LIKE_IT = "FROM operations WHERE scope = ? AND key > ? AND key < ?"


def prefix_of(content: str) -> str:
    return f"{_PREFIX}{content} "


def name(new: Operation) -> Script[str]:
    """`new.key` is a prefix, and `new.ref` the name to give if no earlier one is left."""
    like_it = new.scope, new.key, f"{new.key}~"
    rows = yield Sql(
        f"SELECT key, ref {_LIKE_IT} AND attempt <> ? ORDER BY key LIMIT 1", (*like_it, new.attempt)
    )
    if rows:
        new.key, new.ref = rows[0]
    else:
        last = yield Sql(f"SELECT key {_LIKE_IT} ORDER BY key DESC LIMIT 1", like_it)
        new.key += f"{int(last[0][0][-8:]) + 1 if last else 1:08}"
    [(new.begun_at,)] = yield Sql("SELECT unix_now()")
    yield from table.put([table.row_of(new)])
    return new.ref


def forget_since(level: Level, seconds: float) -> Script[None]:
    """They are a finished step's. A later step that reads the same means to read anew."""
    yield Sql(
        f"DELETE {_LIKE_IT} AND attempt = ? AND begun_at > unix_now() - ?",
        (level.scope, _PREFIX, f"{_PREFIX}~", level.attempt, seconds),
    )
