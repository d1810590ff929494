"""Who is alive. Every lease has the same TTL, so the order of renewal is the order of expiry.

One ordered hash table is thus the expiry queue too, and a heartbeat costs the same in any fleet.
"""

from collections import OrderedDict
from collections.abc import ItemsView
from dataclasses import dataclass, field

from agent_reach.protocol.manifest import Report
from agent_reach_hosting.protocol.snapshot import Condition
from agent_reach_hosting.settings import Settings
from agent_reach_registry.health import Failures, OutcomeStats

# Heartbeats are jittered by 30%, and need a moment to arrive.
_DUE_AFTER_INTERVALS = 1.5


class AwakeClock:
    """Seconds for which the registry was able to hear heartbeats.

    It is read several times per `max_gap_sec`. A longer gap means that the process was frozen or
    stalled, which is no agent's fault, so the excess does not count.
    """

    def __init__(self, monotonic: float, max_gap_sec: float) -> None:
        self._last = monotonic
        self._max_gap_sec = max_gap_sec
        self._awake_sec = 0.0

    def read(self, monotonic: float) -> float:
        self._awake_sec += min(monotonic - self._last, self._max_gap_sec)
        self._last = monotonic
        return self._awake_sec


@dataclass(slots=True)
class Lease:
    agent_id: str
    interval_sec: float
    renewed_at: float  # on the awake clock
    load_level: float = 0.0
    sent_at: float | None = None  # the last heartbeat's own timestamp
    token_hash: str | None = None  # of the token that last renewed it, unless that was a JWT
    report: Report | None = None
    record: OutcomeStats = field(default_factory=OutcomeStats)
    failures: Failures = field(default_factory=Failures)
    is_restored: bool = False  # from the checkpoint, and not heard from since

    def condition(self, now: float) -> Condition:
        is_late = self.is_restored or self.freshness(now) < 1
        return Condition(is_late, self.failures.is_failing(now), self.failures.last_error)

    def freshness(self, now: float) -> float:
        """1 until a heartbeat is overdue, then falling to 0 over three more intervals."""
        overdue = (now - self.renewed_at) / self.interval_sec - _DUE_AFTER_INTERVALS
        return 1.0 if overdue <= 0 else max(0.0, 1 - overdue / 3)


def may_keep(lease: Lease, settings: Settings) -> bool:
    """Whether its next heartbeat could be let in, as far as the settings tell."""
    if not settings.agents:
        return True
    if lease.token_hash:
        identity = settings.identities_by_token_hash.get(lease.token_hash)
    else:
        identity = settings.identities.get(lease.agent_id)
    if identity is None or identity.id != lease.agent_id:
        return False
    return identity.enabled and "agent" in identity.roles


class Leases:
    def __init__(self) -> None:
        self._leases: OrderedDict[str, Lease] = OrderedDict()

    def __len__(self) -> int:
        return len(self._leases)

    def get(self, instance_id: str) -> Lease | None:
        return self._leases.get(instance_id)

    def items(self) -> ItemsView[str, Lease]:
        return self._leases.items()

    def grant(self, instance_id: str, agent_id: str, interval_sec: float, now: float) -> None:
        """An instance that registers again keeps its outcome statistics."""
        lease = self._leases.setdefault(instance_id, Lease(agent_id, interval_sec, now))
        lease.interval_sec = interval_sec
        self.renew(instance_id, now)

    def renew(self, instance_id: str, now: float) -> None:
        lease = self._leases[instance_id]
        lease.renewed_at, lease.is_restored = now, False
        self._leases.move_to_end(instance_id)

    def revoke(self, instance_id: str) -> None:
        del self._leases[instance_id]

    def lapsed(self, now: float, ttl_sec: float) -> list[str]:
        instance_ids = []
        for instance_id, lease in self._leases.items():
            if now < lease.renewed_at + ttl_sec:
                break
            instance_ids.append(instance_id)
        return instance_ids
