"""What a manifest must satisfy beyond its shape."""

import ipaddress
from collections.abc import Container

import jsonschema
import jsonschema_rs
from msgspec.structs import replace
from yarl import URL

from agent_reach.protocol import codec
from agent_reach.protocol.errors import AccessDenied, invalid_field
from agent_reach.protocol.manifest import JsonSchema, Manifest, Runtime
from agent_reach_hosting import networks
from agent_reach_hosting.access import check_acts_as
from agent_reach_hosting.schemas import Schema, field_error, shorten
from agent_reach_hosting.settings import Identity, Settings, allows

EXTERNAL_PREFIX = "external:"  # of the instance_id


def check_permission(manifest: Manifest[JsonSchema], identity: Identity) -> None:
    check_acts_as(identity, manifest.agent_id)
    for skill in manifest.skills:
        if not allows(identity.may_offer, skill.skill_id):
            detail = f"{identity.id} may not offer the skill {skill.skill_id} (see may_offer)"
            raise AccessDenied("may_not_offer", detail)
    zone = manifest.runtime.zone
    if zone is not None and not allows(identity.zones, zone):
        raise AccessDenied("may_not_claim_zone", f"{identity.id} may not claim the zone {zone}")


def check_skills(manifest: Manifest[JsonSchema], settings: Settings) -> None:
    max_skills = settings.limits.max_skills
    if len(manifest.skills) > max_skills:
        detail = f"there are more skills than limits.max_skills ({max_skills})"
        raise invalid_field("/skills", detail, "too_many_skills")
    first: dict[str, int] = {}
    for index, skill in enumerate(manifest.skills):
        if first.setdefault(skill.skill_id, index) != index:
            raise invalid_field(f"/skills/{index}/skill_id", f"{skill.skill_id} is given twice")


def check_runtime(runtime: Runtime, settings: Settings) -> None:
    """For an agent that registers itself."""
    ttl_sec = settings.registry.ttl_sec
    if runtime.is_external:
        detail = f"must be http, link or connect; {runtime.transport} agents go in external_agents"
        raise invalid_field("/runtime/transport", detail)
    if (runtime.instance_id or "").startswith(EXTERNAL_PREFIX):
        detail = f"ids that start with {EXTERNAL_PREFIX} are kept for external_agents"
        raise invalid_field("/runtime/instance_id", detail)
    if (runtime.heartbeat_interval_sec or 0) > ttl_sec / 3:
        detail = f"must be at most a third of the registry's ttl_sec ({ttl_sec:g})"
        raise invalid_field("/runtime/heartbeat_interval_sec", detail, "heartbeat_too_slow")
    if runtime.dials_in and not runtime.auth_token:
        detail = "is needed with the transport connect, so that nobody else can open its link"
        raise invalid_field("/runtime/auth_token", detail)
    if fault := _endpoint_fault(runtime, settings):
        raise invalid_field("/runtime/endpoint", fault)


def _endpoint_fault(runtime: Runtime, settings: Settings) -> str | None:
    if runtime.dials_in:
        return "must be left out, as the transport connect has none" if runtime.endpoint else None
    try:
        url = URL(runtime.endpoint)
        host = url.host
    except ValueError as error:
        return f"is not a URL: {error}"
    if url.scheme not in ("http", "https") or not host:
        return "must be a URL that starts with http:// or https://"
    if url.port == 0 or any(letter.isspace() for letter in host):
        return "must name a host and a port that routers can dial"
    if url.user or url.password:
        return "is shown in listings, so it may not hold credentials; use auth_token"
    try:
        unspecified = ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return None
    if unspecified:
        return f"{host} is an address to bind; give one that routers can reach"
    return networks.refusal(host, settings.agent_networks)


def split_schemas(
    manifest: Manifest[JsonSchema], known: Container[str]
) -> tuple[Manifest[str], dict[str, str]]:
    """Swap the schemas for their digests, checking each that is not yet `known`."""
    texts: dict[str, str] = {}

    def swap(schema: JsonSchema, pointer: str) -> str:
        digest = codec.digest(schema)
        if digest not in texts:
            if digest not in known:
                _check_schema(schema, pointer)
            texts[digest] = codec.to_json(schema).decode()
        return digest

    skills = [
        replace(
            skill,
            input_schema=swap(skill.input_schema, f"/skills/{index}/input_schema"),
            output_schema=swap(skill.output_schema, f"/skills/{index}/output_schema"),
        )
        for index, skill in enumerate(manifest.skills)
    ]
    return replace(manifest, skills=skills), texts  # type: ignore[arg-type]  # S has changed


_REFERENCES: dict[type, type[jsonschema.protocols.Validator]] = {
    jsonschema_rs.Draft4Validator: jsonschema.Draft4Validator,
    jsonschema_rs.Draft6Validator: jsonschema.Draft6Validator,
    jsonschema_rs.Draft7Validator: jsonschema.Draft7Validator,
    jsonschema_rs.Draft201909Validator: jsonschema.Draft201909Validator,
    jsonschema_rs.Draft202012Validator: jsonschema.Draft202012Validator,
}


def _check_schema(schema: JsonSchema, pointer: str) -> None:
    """The reference implementation must find it valid, and the routers' must compile it."""
    try:
        reference = _REFERENCES[jsonschema_rs.validator_cls_for(schema)]
        # With no format checker, because it would read patterns as Python's and not ECMAScript's.
        faults = reference(reference.META_SCHEMA).iter_errors(schema)
        if fault := jsonschema.exceptions.best_match(faults):
            where, detail = codec.pointer(fault.absolute_path), shorten(fault.message)
        else:
            Schema(schema)
            return
    except jsonschema_rs.ValidationError as error:
        spot = field_error(error)
        where, detail = spot.pointer, spot.detail
    except RecursionError:
        where, detail = "", "the schema is nested too deeply"
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        where, detail = "", shorten(str(error))
    raise invalid_field(pointer + where, detail, "invalid_schema")
