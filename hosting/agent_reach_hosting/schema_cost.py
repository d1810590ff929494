"""Whether a value's errors can be listed in reasonable time.

The validator says yes or no quickly, but to list errors it goes down every branch of every union.
Where references recur, as in an expression tree, that is exponential in the value's depth, and it
cannot be interrupted. So the same ways are walked here first, by a loop that can give up.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urljoin

import jsonschema_rs

from agent_reach.protocol.manifest import JsonSchema

_BASE = "https://schema.invalid/"


def is_walkable(document: JsonSchema, value: Any, max_steps: int) -> bool:
    base = urljoin(_BASE, str(document.get("$id", "")) if isinstance(document, dict) else "")
    try:
        resolver = jsonschema_rs.Registry([(base, document)], retriever=_offline).resolver(base)
        return _walk(document, value, resolver, max_steps)
    except (ValueError, jsonschema_rs.ReferencingError):  # a way that cannot be followed from here
        return False


def _walk(document: JsonSchema, value: Any, resolver: Any, max_steps: int) -> bool:
    targets: dict[tuple[str, str], tuple[Any, Any]] = {}
    pending = [(document, resolver, value)]
    while pending and max_steps >= 0:
        schema, resolver, value = pending.pop()
        if isinstance(schema, dict):
            steps = [(inner, resolver, part) for inner, part in _steps(schema, value)]
            for keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
                if isinstance(reference := schema.get(keyword), str):
                    if (key := (resolver.base_uri, reference)) not in targets:
                        found = resolver.lookup(reference)
                        targets[key] = found.contents, found.resolver
                    steps.append((*targets[key], value))
            pending += steps
            max_steps -= len(steps)
    return not pending


def _steps(schema: dict[str, Any], value: Any) -> Iterator[tuple[Any, Any]]:
    """Each subschema that may apply, with the part of the value that it applies to."""
    for keyword, inner in schema.items():
        match keyword, inner, value:
            case "allOf" | "anyOf" | "oneOf", list(), _:
                yield from ((each, value) for each in inner)
            case "then" | "else", _, _:
                yield inner, value
            case "dependentSchemas" | "dependencies", dict(), dict():
                yield from ((inner[key], value) for key in inner.keys() & value.keys())
            case "properties", dict(), dict():
                yield from ((inner[key], value[key]) for key in inner.keys() & value.keys())
            case "patternProperties", dict(), dict():
                yield from ((each, part) for each in inner.values() for part in value.values())
            case "additionalProperties", dict(), dict():
                named = schema.get("properties", ())
                yield from ((inner, part) for key, part in value.items() if key not in named)
            case "items" | "prefixItems", list(), list():
                yield from zip(inner, value, strict=False)
            case "items" | "additionalItems", dict(), list():
                yield from ((inner, part) for part in value)


def _offline(uri: str) -> Any:
    raise ValueError("nothing is ever fetched")
