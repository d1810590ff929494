"""A reply in a conversation as the value that a question asks for."""

from collections.abc import Iterator
from typing import Any

from agent_reach.protocol.manifest import JsonSchema
from agent_reach.protocol.tasks import Hold, TaskRecord
from agent_reach_hosting.schemas import Schema
from agent_reach_router.api.arguments import unquoted
from agent_reach_router.api.schema_types import referred

# For a value that is no object, where a protocol carries only objects.
WRAPPER = "answer"

_BOOLEANS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


def question_of(record: TaskRecord) -> Hold | None:
    """Only the hold that its state is about, so that a reply answers what its sender was shown."""
    return record.hold if record.hold and record.hold.kind == "input" else None


def read(reply: Any, schema: JsonSchema, max_nesting: int) -> Any:
    """The first reading that fits. With none, the plainest, for its faults to be named."""
    readings = _readings(reply, schema, max_nesting)
    return next(filter(Schema(schema).accepts, readings), unquoted(reply, schema, max_nesting))


def resolved(schema: Any, root: JsonSchema) -> dict[str, Any]:
    """With what its `$ref` names, and without the choice of null."""
    if not isinstance(schema, dict):
        return {}
    choices = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
    if len(choices) == 1 and isinstance(choices[0], dict):
        schema = choices[0] | {key: each for key, each in schema.items() if key != "anyOf"}
    if isinstance(target := referred(schema, root), dict):
        schema = target | {key: each for key, each in schema.items() if key != "$ref"}
    return dict(schema)


def _readings(reply: Any, root: JsonSchema, max_nesting: int) -> Iterator[Any]:
    yield reply
    yield unquoted(reply, root, max_nesting)
    if isinstance(reply, dict) and list(reply) == [WRAPPER]:
        yield from _readings(reply[WRAPPER], root, max_nesting)
    if not isinstance(reply, str):
        return
    schema = resolved(root, root)
    yield from _meanings(reply, schema)
    if len(fields := schema.get("properties", {})) == 1:
        [(name, field)] = fields.items()
        for value in (reply, *_meanings(reply, resolved(field, root))):
            yield unquoted({name: value}, root, max_nesting)


def _meanings(text: str, schema: dict[str, Any]) -> Iterator[Any]:
    word = text.strip().casefold()
    yield text.strip()
    named = [it for it in schema.get("enum", ()) if isinstance(it, str) and it.casefold() == word]
    if len(named) == 1:
        yield named[0]
    if word in _BOOLEANS:
        yield _BOOLEANS[word]
