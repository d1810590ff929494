"""Sliding-window rate limits, counted in the journal so that they hold across routers.

The calls under each key are numbered. A limit of N lets a call through if the one N places before
it has left the window: one look-up, however large N is, and no more than N marks are kept.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from agent_reach_router.journal.script import Row, Script, Sql, SqlValues

_LONGEST_WINDOW_SEC = 86400
# A mark this far in the future was made by a clock that has since been put back.
_CLOCK_WAS_WRONG_SEC = 60


class Quota(NamedTuple):
    key: str
    calls: int
    window_sec: float


class OverQuota(NamedTuple):
    quota: Quota
    retry_after_sec: float


@dataclass
class Ledger:
    """The marks that one batch of calls can need."""

    now: float
    last: dict[str, int] = field(default_factory=dict)
    marks: dict[tuple[str, int], float] = field(default_factory=dict)
    spent: list[Row] = field(default_factory=list)
    keep: dict[str, int] = field(default_factory=dict)

    def spend(self, quotas: Sequence[Quota]) -> OverQuota | None:
        """From all of them, or from none."""
        waits = [OverQuota(quota, self._wait_sec(quota)) for quota in quotas]
        if (
            waits
            and (worst := max(waits, key=lambda each: each.retry_after_sec)).retry_after_sec > 0
        ):
            return worst
        for key, calls, _ in quotas:
            number = self.last[key] = self.last[key] + 1
            self.marks[key, number] = self.now
            self.spent.append((key, number, self.now))
            self.keep[key] = calls
        return None

    def save(self) -> Script[None]:
        yield SqlValues("INSERT INTO quota_marks {values}", self.spent)
        for key, calls in self.keep.items():
            yield Sql(
                "DELETE FROM quota_marks WHERE quota = ? AND number <= ?",
                (key, self.last[key] - calls),
            )

    def _wait_sec(self, quota: Quota) -> float:
        at = self.marks.get((quota.key, self.last[quota.key] + 1 - quota.calls))
        if at is None or at > self.now + _CLOCK_WAS_WRONG_SEC:
            return 0
        return at + quota.window_sec - self.now


def load(quotas: Iterable[Quota], now: float) -> Script[Ledger]:
    ledger, wanted = Ledger(now), Counter(quotas)
    for key, calls, _ in wanted:
        [(last,)] = yield Sql(
            "SELECT coalesce(max(number), 0) FROM quota_marks WHERE quota = ?", (key,)
        )
        rows = yield Sql(
            """SELECT number, at FROM quota_marks
               WHERE quota = ? AND number > ? ORDER BY number LIMIT ?""",
            (key, last - calls, wanted.total()),
        )
        ledger.last[key] = last
        ledger.marks.update(((key, number), at) for number, at in rows)
    return ledger


def remove_stale() -> Script[None]:
    """The marks of quotas that nothing has spent for longer than any window."""
    yield Sql(
        """DELETE FROM quota_marks WHERE quota IN
           (SELECT quota FROM quota_marks GROUP BY quota HAVING max(at) < unix_now() - ?)""",
        (_LONGEST_WINDOW_SEC,),
    )
