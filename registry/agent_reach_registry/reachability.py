"""What routers say of the instances that they cannot reach. `now` is the awake clock.

They need not agree, so each router's last report is kept whole, and none undoes another. One router
that cannot dial an instance is trouble, since its tasks wait. One that dials in needs only one
link, so it is in trouble when no router knows of any.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from msgspec import Struct

from agent_reach_hosting.protocol.snapshot import REACH_REPORT_SEC, Instance, ReachReport

_STALE_SEC = 4 * REACH_REPORT_SEC
_MAX_ROUTERS = 256


class Unreachable(Struct, frozen=True):
    detail: str
    routers: int  # that cannot reach it
    of_routers: int  # in its region


class _Heard(NamedTuple):
    report: ReachReport
    at: float


class Reachability:
    def __init__(self) -> None:
        self._reports: dict[str, _Heard] = {}  # by router_id, the oldest first
        self._faults: dict[str, list[str]] = {}  # by instance_id
        self._routers: Counter[str | None] = Counter()  # by region

    @property
    def is_known(self) -> bool:
        return bool(self._reports)

    def take(self, report: ReachReport, now: float) -> set[str]:
        """Returns the instances that this router can reach again."""
        before = self._reports.pop(report.router_id, None)
        self._reports[report.router_id] = _Heard(report, now)
        if len(self._reports) > _MAX_ROUTERS:
            del self._reports[next(iter(self._reports))]
        if before is None or before.report != report:
            self._tally()
        return before.report.faults.keys() - report.faults.keys() if before else set()

    def expire(self, now: float) -> None:
        fresh = {key: each for key, each in self._reports.items() if now - each.at < _STALE_SEC}
        if len(fresh) < len(self._reports):
            self._reports = fresh
            self._tally()

    def of(self, instance: Instance) -> Unreachable | None:
        if not (faults := self._faults.get(instance.instance_id)):
            return None
        routers = max(self._routers[instance.region], len(faults))
        if instance.manifest.runtime.dials_in and len(faults) < routers:
            return None
        return Unreachable(min(faults), len(faults), routers)

    def _tally(self) -> None:
        faults = defaultdict[str, list[str]](list)
        for report, _ in self._reports.values():
            for instance_id, detail in report.faults.items():
                faults[instance_id].append(detail)
        self._faults = faults
        self._routers = Counter(report.region for report, _ in self._reports.values())
