"""Fleets made by hand, for the rules that need no socket."""

from agent_reach.protocol.manifest import Manifest, Runtime, Skill
from agent_reach_hosting.protocol.snapshot import Delta, Instance
from agent_reach_router.placement.fleet import Fleet

SCHEMAS = {"any": "{}", "text": '{"type":"string"}', "number": '{"type":"number"}', "bad": "7"}
TTL_SEC = 10


def instance(name, skills=None, *, agent_id="worker", tags=(), drained=False, **runtime):
    """`skills` maps each skill_id to the name of its input schema."""
    offered = [Skill(key, schema, "any") for key, schema in (skills or {"work": "any"}).items()]
    manifest = Manifest(agent_id, Runtime(**{"endpoint": name} | runtime), offered, tags=list(tags))
    return Instance(name, manifest, "default", drained)


def delta(*instances, epoch="first", version=1, full=True, **fields):
    return Delta(epoch, version, full, TTL_SEC, list(instances), SCHEMAS, **fields)


def fleet_of(*instances, **fields):
    fleet = Fleet()
    fleet.apply(delta(*instances, **fields), now=0)
    return fleet
