"""Counts of the tasks that end, by the minute.

Reading them off the stored tasks would cost in step with the rate. Times are counted in buckets,
each 9% wider than the last, so that routers' counts add up to one median.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.protocol.overview import FAILURES, Minute

_BUCKETS_PER_DOUBLING = 8


class Figures(Struct, omit_defaults=True):
    """Of one router in one minute."""

    failed: int = 0
    queued: int = 0  # at most
    took: dict[int, int] = {}  # the tasks that ended, by their bucket


class Tally:
    def __init__(self) -> None:
        self.minutes = defaultdict[int, Figures](Figures)  # since 1970

    def count(self, record: TaskRecord, now: float) -> None:
        """A task that has just ended. Its time runs from when it was due to start."""
        figures, began = self.minutes[int(now // 60)], record.created_at
        if (start_at := record.request.start_at) and start_at > began:
            began = start_at
        took_ms = max((now - began.timestamp()) * 1000, 1)
        bucket = round(math.log2(took_ms) * _BUCKETS_PER_DOUBLING)
        figures.took[bucket] = figures.took.get(bucket, 0) + 1
        figures.failed += record.state in FAILURES


def summed(minute: int, of_routers: Sequence[Figures]) -> Minute:
    took = Counter[int]()
    for each in of_routers:
        took.update(each.took)
    return Minute(
        at=moment(minute * 60),
        ended=took.total(),
        failed=sum(each.failed for each in of_routers),
        queued=sum(each.queued for each in of_routers),
        median_ms=_percentile(took, 0.5),
        p95_ms=_percentile(took, 0.95),
    )


def _percentile(took: Counter[int], share: float) -> float | None:
    left = share * took.total()
    for bucket in sorted(took):
        if (left := left - took[bucket]) <= 0:
            return round(math.exp2(bucket / _BUCKETS_PER_DOUBLING), 1)
    return None
