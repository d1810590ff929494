"""One schema's `$defs`, to which msgspec, pydantic and our own shapes all add."""

import re
from collections.abc import Callable, Hashable, Iterator
from itertools import count
from typing import Any, Literal

import msgspec

Schema = dict[str, Any]
Mode = Literal["validation", "serialization"]

_DEFS = "#/$defs/"


class Definitions:
    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self._schemas: dict[str, Schema] = {}
        self._names: dict[Hashable, str] = {}

    def adopt(self, generate: Callable[[str], Schema]) -> Schema:
        """Take in a library's schema. `generate` is told how its references are to start."""
        for prefix in _prefixes():
            schema = generate(_DEFS + prefix)
            theirs = {prefix + name: each for name, each in schema.pop("$defs", {}).items()}
            if all(self._schemas.get(name, each) == each for name, each in theirs.items()):
                break
        self._schemas |= theirs
        return schema

    def refer(self, owner: Hashable, title: str, generate: Callable[[], Schema]) -> Schema:
        """A reference to a schema that is generated once, and may refer to itself."""
        if owner not in self._names:
            names = (prefix + re.sub(r"\W", "_", title, flags=re.ASCII) for prefix in _prefixes())
            name = self._names[owner] = next(each for each in names if each not in self._schemas)
            self._schemas[name] = {"$comment": "holds the name meanwhile"}
            self._schemas[name] = generate()
        return {"$ref": _DEFS + self._names[owner]}

    def document(self, root: Schema) -> Schema:
        defs = dict(self._schemas)
        if (name := root.get("$ref", "").removeprefix(_DEFS)) in defs:
            # People and other tools expect the fields at the top, not behind a reference.
            is_recursive = f'"{_DEFS}{name}"'.encode() in msgspec.json.encode(defs)
            root = (defs[name] if is_recursive else defs.pop(name)) | root
            del root["$ref"]
        return root | {"$defs": defs} if defs else root


def branches(schema: Schema) -> Iterator[Schema]:
    """The members of a union, however it is nested, or else the schema itself."""
    if "anyOf" in schema:
        for member in schema["anyOf"]:
            yield from branches(member)
    else:
        yield schema


def require(schema: Schema, keys: list[str]) -> None:
    """Require a field of an object, under any one of its keys."""
    if len(keys) > 1:
        schema.setdefault("allOf", []).append({"anyOf": [{"required": [key]} for key in keys]})
    else:
        schema["required"] += keys


def _prefixes() -> Iterator[str]:
    """Two classes may share a name."""
    return (f"{number}." if number > 1 else "" for number in count(1))
