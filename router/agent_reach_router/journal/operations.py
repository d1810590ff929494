"""The calls and sub-tasks that a hop has asked for, so that its next attempt can find them again.

A retry should take the way that the attempt before it took. If a handler met a failure and went on,
to a fallback say, then trying the failed thing again might succeed, and both would take effect. So
a failure that was followed by anything else is replayed, and only the last ones are tried again.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from agent_reach_router.journal.script import Script, Sql, SqlValues

Kind = Literal["call", "subtask"]


class Operation(Struct):
    scope: str  # its hop; a retry of the task keeps it
    key: str  # its name, or its content
    kind: Kind
    ref: str  # the call or the sub-task that last stood for it
    content: str  # a digest of how it was last worded
    begun_at: float  # of a sub-task, by the database's clock
    # Who has asked for it: the last to do so, and the first.
    root_task_id: str
    task_id: str
    attempt: int
    first_attempt: int
    failed: int = 0  # 1 while it has failed, and `attempt` has asked for nothing since
    passed: int = 0  # how many of its failures a handler has got past
    replayed: int = 0  # how many of those `attempt` has seen
    is_shared: int = 0  # 1 if the call is another task's, whose hold must hold this one too

    def asked_again(self, by: "Operation") -> "Operation":
        """As a later attempt finds it. Nothing is replayed once a person has retried the tree."""
        if by.attempt == self.attempt:
            return self
        again = replace(self, task_id=by.task_id, attempt=by.attempt, failed=0, replayed=0)
        if self.passed:  # what followed its failure may have been done in its place
            again.first_attempt, again.begun_at = by.attempt, by.begun_at
        if by.root_task_id != self.root_task_id:
            again.root_task_id, again.passed = by.root_task_id, 0
        return again


_FIELDS = Operation.__struct_fields__
_PUT = f"""INSERT INTO operations ({", ".join(_FIELDS)}) {{values}} ON CONFLICT (scope, key)
           DO UPDATE SET {", ".join(f"{each} = excluded.{each}" for each in _FIELDS[2:])}"""


def find(scope: str, key: str) -> Script[Operation | None]:
    rows = yield Sql(
        f"SELECT {', '.join(_FIELDS)} FROM operations WHERE scope = ? AND key = ?", (scope, key)
    )
    return Operation(*rows[0]) if rows else None


def put(operation: Operation) -> Script[None]:
    yield SqlValues(_PUT, [astuple(operation)])


def move_on(scope: str, attempt: int) -> Script[None]:
    """The attempt asks for something, so it has got past the failures that it has met."""
    yield Sql(
        """UPDATE operations SET failed = 0, passed = passed + 1, replayed = replayed + 1
           WHERE scope = ? AND attempt = ? AND failed = 1""",
        (scope, attempt),
    )


def mark_failed(kind: Kind, ref: str) -> Script[None]:
    yield Sql("UPDATE operations SET failed = 1 WHERE ref = ? AND kind = ?", (ref, kind))


def redirect(call_id: str, to_call_id: str) -> Script[None]:
    yield Sql(
        "UPDATE operations SET ref = ?, is_shared = 1 WHERE ref = ? AND kind = 'call'",
        (to_call_id, call_id),
    )
