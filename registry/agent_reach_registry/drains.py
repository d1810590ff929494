"""Operators' drain flags. Each has a time, so registries that swap them in any order agree.

An agent's drain and an instance's own are apart: either drains it, and each is lifted alone.
An instance's is set under its id and under its place, so that it outlasts a restart there.
"""

from collections.abc import Iterable, Mapping

from agent_reach.protocol import codec
from agent_reach_hosting.protocol.snapshot import DrainFlag, Instance

_UNSET = DrainFlag(0, False)
# Long enough for an instance to come back, and for a peer to hear that a flag was lifted.
_KEEP_SEC = 7 * 86400
_MAX_FLAGS = 10_000


def agent_key(agent_id: str) -> str:
    return f"agent {agent_id}"


def instance_key(instance_id: str) -> str:
    return f"instance {instance_id}"


def own_keys(instance: Instance) -> tuple[str, str]:
    """The place is a digest, since an endpoint may hold a secret."""
    return instance_key(instance.instance_id), f"place {codec.digest(instance.place)}"


def has_own_drain(instance: Instance, flags: Mapping[str, DrainFlag]) -> bool:
    return bool(flags) and max(flags.get(key, _UNSET) for key in own_keys(instance)).drained


def is_drained(instance: Instance, flags: Mapping[str, DrainFlag]) -> bool:
    of_agent = flags.get(agent_key(instance.manifest.agent_id), _UNSET)
    return of_agent.drained or bool(instance.manifest.stopping) or has_own_drain(instance, flags)


def from_first_release(
    flags: Mapping[str, DrainFlag], instances: Iterable[Instance]
) -> dict[str, DrainFlag]:
    """There, undraining an agent lifted its instances' drains, but left their flags set."""
    lifted = {instance_key(each.instance_id) for each in instances if not each.drained}
    return {key: flag for key, flag in flags.items() if key not in lifted}


def newest(drained: bool, flags: Mapping[str, DrainFlag], now: float) -> DrainFlag:
    """A flag that outranks all that are known, even those from a clock that runs ahead."""
    return DrainFlag(max(now, max(flags.values(), default=_UNSET).at + 0.001), drained)


def merged(
    ours: Mapping[str, DrainFlag],
    theirs: Mapping[str, DrainFlag],
    live: Iterable[Instance],
    now: float,
) -> dict[str, DrainFlag]:
    """Without the old flags of instances that have gone. An agent's flag outlives its instances."""
    latest = {key: max(ours.get(key, _UNSET), theirs.get(key, _UNSET)) for key in {*ours, *theirs}}
    old = {
        key for key in latest if now - latest[key].at >= _KEEP_SEC and not key.startswith("agent ")
    }
    if old:
        old.difference_update(*map(own_keys, live))
    kept = [(key, flag) for key, flag in latest.items() if key not in old]
    return dict(sorted(kept, key=lambda each: (each[1].drained, each[1].at))[-_MAX_FLAGS:])
