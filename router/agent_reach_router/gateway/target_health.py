"""How a target is doing, by what it answered.

A call's state would mislead: a fallback delivers for a target that is down, a 401 is a delivery,
and a dead letter that is discarded has failed all the same.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from msgspec import Struct

from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallAttempt
from agent_reach.protocol.tasks import Error
from agent_reach_router.journal import traffic
from agent_reach_router.journal.script import Script

# These refuse the gateway's credentials, and so every call alike.
_LOCKED_OUT = 401, 403, 407


class _Tried(Struct):
    attempts: list[CallAttempt] = []


@dataclass
class TargetHealth:
    calls: int = 0
    errors: int = 0
    refusals: int = 0  # of what a call asked for, by a target that works
    last_error: Error | None = None
    last_error_at: datetime | None = None
    is_failing: bool = False  # the latest was an error

    def add(self, attempt: CallAttempt) -> None:
        """In the order of their start."""
        self.calls += 1
        self.is_failing = attempt.error is not None or attempt.status in _LOCKED_OUT
        if self.is_failing:
            answered = f"{attempt.target_id} answered HTTP {attempt.status}"
            self.errors, self.last_error_at = self.errors + 1, attempt.started_at
            self.last_error = attempt.error or Error("target_refused", answered)
        elif attempt.effect == "refused":
            self.refusals += 1


def read(target_ids: Iterable[str]) -> Script[defaultdict[str, TargetHealth]]:
    """A call counts once at each target that it has tried, by its last attempt there."""
    outcomes: list[CallAttempt] = []
    for target_id in target_ids:
        for record in (yield from traffic.latest_calls_to(target_id)):
            attempts = codec.from_json(record, _Tried).attempts
            outcomes += {each.target_id: each for each in attempts}.values()
    health = defaultdict[str, TargetHealth](TargetHealth)
    for each in sorted(outcomes, key=lambda each: each.started_at):
        health[each.target_id].add(each)
    return health
