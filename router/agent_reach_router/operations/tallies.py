"""How many steps and waits a hop has. Counting its rows for each new one would be quadratic."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from agent_reach.protocol.errors import InvalidRequest
from agent_reach_router.journal.script import Row, Script, Sql
from agent_reach_router.operations import table
from agent_reach_router.operations.operation import Operation


class Tally(NamedTuple):
    operation: Operation  # whose `position` in the journal is the count
    limit: int

    def refusal(self) -> InvalidRequest:
        detail = f"the hop has had limits.max_steps ({self.limit}) steps and waits"
        return InvalidRequest("too_many_steps", f"{detail}; go on in a sub-task or a next hop")


class Counts:
    """Those of one transaction, which must put their `rows`."""

    def __init__(self, known: dict[str, int]) -> None:
        self._known = known
        self.rows: dict[str, Row] = {}

    def add_one(self, tally: Tally) -> bool:
        """False if it is at its limit."""
        ref = tally.operation.ref
        if (count := self._known.get(ref, 0) + 1) > tally.limit:
            return False
        self._known[ref] = count
        self.rows[ref] = table.row_of(replace(tally.operation, position=count))
        return True


def read(tallies: Sequence[Tally]) -> Script[Counts]:
    refs = list({each.operation.ref for each in tallies})
    rows = yield Sql("SELECT ref, position FROM operations WHERE ref IN ?", [refs])
    return Counts({row[0]: row[1] for row in rows})


def add_one(tally: Tally) -> Script[bool]:
    counts = yield from read([tally])
    if has_room := counts.add_one(tally):
        yield from table.put([*counts.rows.values()])
    return has_room
