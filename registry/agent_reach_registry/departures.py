"""The instances that have gone within a day, with when and why. Times are Unix seconds."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent_reach.protocol.manifest import Manifest
from agent_reach_hosting.protocol.snapshot import GoneReason, Instance, LastError

_KEEP_SEC = 86400
_MAX_DEPARTURES, _MAX_PER_AGENT = 2000, 20
_MAX_SKILL_IDS = 20
_WHY: dict[GoneReason, str] = {
    "left": "it left by itself",
    "replaced": "another instance took its endpoint",
    "expired": "its heartbeats stopped",
    "revoked": "its identity or token was withdrawn",
    "peer_lost": "the peer registry that held it no longer lists it",
}


class Departure(Struct, frozen=True):
    instance_id: str
    manifest: Manifest[str]  # with neither skills nor a secret
    region: str
    skill_ids: list[str]
    reason: GoneReason
    at: float
    heard_at: float  # its last sign of life
    last_error: LastError | None = None

    @property
    def why(self) -> str:
        return _WHY[self.reason]

    @property
    def is_loss(self) -> bool:
        """Nobody meant it to go."""
        return self.reason not in ("left", "replaced")


def departure(
    instance: Instance, reason: GoneReason, now: float, silent_sec: float, error: LastError | None
) -> Departure:
    manifest = instance.manifest
    bare = replace(manifest, skills=[], runtime=replace(manifest.runtime, auth_token=None))
    skill_ids = [each.skill_id for each in manifest.skills[:_MAX_SKILL_IDS]]
    return Departure(
        instance.instance_id, bare, instance.region, skill_ids, reason, now, now - silent_sec, error
    )


def kept(departures: Iterable[Departure], now: float) -> list[Departure]:
    """Where room is short, losses outlast the rest, or routine restarts would push them out."""
    counts, found = Counter[str](), []
    for each in sorted(departures, key=lambda each: -each.heard_at):
        counts[each.manifest.agent_id] += 1
        if now - each.at < _KEEP_SEC and counts[each.manifest.agent_id] <= _MAX_PER_AGENT:
            found.append(each)
    latest = {each.manifest.agent_id: each for each in reversed(found)}
    found.sort(key=lambda each: (not each.is_loss, each is not latest[each.manifest.agent_id]))
    return found[:_MAX_DEPARTURES]


def last_of(departures: Sequence[Departure]) -> Departure:
    """The last to be alive speaks for an agent: one that was killed may expire after its heir."""
    return max(departures, key=lambda each: each.heard_at)
