"""Reading a fleet from a snapshot or a checkpoint, where one instance must not spoil the rest."""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from agent_reach.protocol import codec
from agent_reach_hosting import log
from agent_reach_hosting.protocol.snapshot import Delta, Instance

T = TypeVar("T")

# Given instances and the fleet's schemas, raises ValueError if one is of no use.
Check = Callable[[list[Instance], dict[str, str]], None]


class _RawFleet(Struct):
    instances: list[Any] = []
    schemas: dict[str, str] = {}


def read_fleet(kind: type[T], check: Check, content: Any) -> T:
    """An instance that is unreadable or of no use is left out, and in a delta counts as removed."""
    raw, instances, ignored = codec.read(content, _RawFleet), [], []
    for each in raw.instances:
        try:
            instance = codec.read(each, Instance)
            check([instance], raw.schemas)
            instances.append(instance)
        except ValueError as error:
            ignored.append(str(each.get("instance_id") if isinstance(each, dict) else None))
            log.warning("instance_ignored", instance_id=ignored[-1], detail=str(error))
    fleet = codec.read(content | {"instances": instances}, kind)
    if isinstance(fleet, Delta):
        fleet.removed += ignored
    return fleet
