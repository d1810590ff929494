"""Operators' drain flags. Each has a time, so registries that swap them in any order agree."""

from collections.abc import Container, Mapping

from agent_reach_hosting.protocol.snapshot import DrainFlag, Instance

_UNSET = DrainFlag(0, False)
# Long enough for an instance to come back, and for a peer to hear that a flag was lifted.
_KEEP_SEC = 7 * 86400
_MAX_FLAGS = 10_000


def agent_key(agent_id: str) -> str:
    return f"agent {agent_id}"


def instance_key(instance_id: str) -> str:
    return f"instance {instance_id}"


def is_drained(instance: Instance, flags: Mapping[str, DrainFlag]) -> bool:
    keys = agent_key(instance.manifest.agent_id), instance_key(instance.instance_id)
    return max(flags.get(key, _UNSET) for key in keys).drained


def newest(drained: bool, flags: Mapping[str, DrainFlag], now: float) -> DrainFlag:
    """A flag that outranks all that are known, even those from a clock that runs ahead."""
    return DrainFlag(max(now, max(flags.values(), default=_UNSET).at + 0.001), drained)


def merged(
    ours: Mapping[str, DrainFlag], theirs: Mapping[str, DrainFlag], live: Container[str], now: float
) -> dict[str, DrainFlag]:
    """Without the old flags of instances that have gone. An agent's flag outlives its instances."""
    latest = {key: max(ours.get(key, _UNSET), theirs.get(key, _UNSET)) for key in {*ours, *theirs}}
    kept = [
        (key, flag)
        for key, flag in latest.items()
        if key.startswith("agent ") or now - flag.at < _KEEP_SEC or key.partition(" ")[2] in live
    ]
    return dict(sorted(kept, key=lambda each: (each[1].drained, each[1].at))[-_MAX_FLAGS:])
