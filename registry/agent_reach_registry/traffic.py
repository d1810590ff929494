"""Operators' traffic shares. As with drain flags, the later of two for one agent wins."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from agent_reach.protocol.errors import Conflict, InvalidRequest
from agent_reach_hosting.protocol.snapshot import Instance, Split
from agent_reach_hosting.protocol.versions import (
    Traffic,
    VersionShare,
    effective_shares,
    version_of,
)

_UNSET = Split(0, {})
_KEEP_CLEARED_SEC = 7 * 86400  # for a peer to hear of it
_MAX_AGENTS = 10_000
_ROUNDING = 0.11  # so that thirds add up


def check(shares: Mapping[str, float]) -> None:
    """Weights would do as well, but then `2=10` by itself would give version 2 everything."""
    if abs((total := math.fsum(shares.values())) - 100) > _ROUNDING:
        detail = f"shares are in percent and must add up to 100, but these add up to {total:g}"
        raise InvalidRequest("invalid_shares", detail)


def newest(
    agent_id: str, shares: Mapping[str, float], splits: Mapping[str, Split], now: float
) -> Split:
    """A split that outranks the agent's last, even if that is from a clock that runs ahead."""
    last = splits.get(agent_id, _UNSET)
    if shares and not last.shares and sum(bool(it.shares) for it in splits.values()) >= _MAX_AGENTS:
        raise Conflict("too_many_shares", f"{_MAX_AGENTS} agents have shares; clear some first")
    return Split(max(now, last.at + 0.001), dict(shares))


def merged(ours: Mapping[str, Split], theirs: Mapping[str, Split], now: float) -> dict[str, Split]:
    def precedence(split: Split) -> tuple[object, ...]:
        return split.at, sorted(split.shares.items())

    latest = {
        key: max(ours.get(key, _UNSET), theirs.get(key, _UNSET), key=precedence)
        for key in {*ours, *theirs}
    }
    kept = [(key, it) for key, it in latest.items() if it.shares or now - it.at < _KEEP_CLEARED_SEC]
    kept.sort(key=lambda each: (bool(each[1].shares), each[1].at, each[0]))
    return dict(kept[-2 * _MAX_AGENTS :])


def view(agent_id: str, instances: Iterable[Instance], splits: Mapping[str, Split]) -> Traffic:
    shares = splits.get(agent_id, _UNSET).shares
    own = [each for each in instances if each.manifest.agent_id == agent_id]
    live = Counter(version_of(each.manifest) for each in own if not each.drained)
    effective = effective_shares(shares, live)
    versions = [
        VersionShare(
            version,
            live[version],
            shares.get(version),
            round(effective.get(version, 0), 2) if effective else None,
        )
        for version in sorted({*shares, *(version_of(each.manifest) for each in own)})
    ]
    return Traffic(agent_id, shares, versions)
