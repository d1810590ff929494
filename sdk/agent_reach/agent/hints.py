"""From type hints to JSON Schemas, and from JSON values to the hinted types.

msgspec does both. It does not know pydantic's models, so those are asked to do it themselves.
"""

import re
import types
from collections.abc import Iterator
from typing import Any, Literal, Never, NoReturn, Union, get_args, get_origin

import msgspec

from agent_reach.agent.hop import Handoff


def schema_of(
    *kinds: Any, mode: Literal["validation", "serialization"] = "validation"
) -> dict[str, Any]:
    """A schema for a value of any of the types. A model may be dumped otherwise than it is read."""
    models: dict[str, Any] = {}
    prefixes: dict[Any, str] = {}

    def model_schema(kind: Any) -> dict[str, Any]:
        if kind is object:
            return {"title": "any"}  # msgspec takes an empty schema for a missing one
        if not hasattr(kind, "model_json_schema"):
            raise NotImplementedError  # how a hook tells msgspec that it does not know the type
        # Models may share a name, and one such as `Page[Item]` cannot stand in a reference.
        plain = re.sub(r"\W", "_", kind.__name__, flags=re.ASCII)
        name = prefixes.setdefault(kind, f"{plain}{len(prefixes) or ''}")
        schema = kind.model_json_schema(ref_template=f"#/$defs/{name}.{{model}}", mode=mode)
        models.update({f"{name}.{key}": each for key, each in schema.pop("$defs", {}).items()})
        return dict(schema)

    schemas, defs = msgspec.json.schema_components(kinds, schema_hook=model_schema)
    defs |= models
    if len(schemas) > 1:
        root = {"anyOf": list(schemas)}
    elif (name := schemas[0].get("$ref", "").removeprefix("#/$defs/")) in defs:
        # People and other tools expect the fields at the top, not behind a reference.
        is_recursive = f'"#/$defs/{name}"'.encode() in msgspec.json.encode(defs)
        root = defs[name] if is_recursive else defs.pop(name)
    else:
        root = schemas[0]
    return root | {"$defs": defs} if defs else root


def outputs_of(hint: Any) -> Iterator[Any]:
    """The types that a return hint allows as output: `A | Handoff[B]` gives A and B."""
    origin = get_origin(hint)
    if origin in (Union, types.UnionType):
        for member in get_args(hint):
            yield from outputs_of(member)
    elif origin is Handoff:
        yield from outputs_of(get_args(hint)[0])
    else:
        yield Any if hint in (Handoff, Never, NoReturn) else hint


def convert(value: Any, kind: Any) -> Any:
    """Not strict, because JSON Schema has let `1.0` pass as an integer."""
    return msgspec.convert(value, kind, strict=False, dec_hook=_to_model)


def _to_model(kind: Any, value: Any) -> Any:
    if hasattr(kind, "model_validate_json"):
        return kind.model_validate_json(msgspec.json.encode(value))
    return value
