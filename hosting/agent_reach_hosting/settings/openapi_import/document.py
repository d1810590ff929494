"""An OpenAPI description as JSON values, whether it was written in JSON or in YAML."""

import contextlib
import re
from typing import Any
from urllib.parse import unquote

import msgspec
import yaml

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None, "": None}
_MAX_NODES = 5_000_000  # with each alias spelt out
_MAX_HOPS = 32


class Inexpressible(Exception):
    """Why an operation cannot be an action."""


class Document:
    def __init__(self, content: bytes) -> None:
        """Raises ValueError."""
        self.root = _parse(content)
        if not isinstance(self.root, dict) or not self.root.keys() & {"openapi", "swagger"}:
            raise ValueError("it is no OpenAPI description, since it has no `openapi` key")
        version = str(self.root.get("openapi") or self.root.get("swagger"))
        if not version.startswith("3."):
            raise ValueError(f"it is OpenAPI {version}; convert it to 3.0 or 3.1")
        self.is_3_0 = version.startswith("3.0")
        self._found: dict[str, Any] = {}  # by reference

    def at(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#/"):
            raise Inexpressible(f"the reference {reference!r} does not point into this file")
        if reference in self._found:
            return self._found[reference]
        node = self.root
        for step in unquote(reference[2:]).split("/"):
            step = step.replace("~1", "/").replace("~0", "~")
            try:
                node = node[int(step) if isinstance(node, list) else step]
            except (LookupError, TypeError, ValueError):
                raise Inexpressible(f"the reference {reference} leads nowhere") from None
        self._found[reference] = node
        return node

    def resolved(self, node: Any) -> dict[str, Any]:
        """What an object stands for, if it is a reference."""
        for _ in range(_MAX_HOPS):
            if not isinstance(node, dict) or "$ref" not in node:
                return node if isinstance(node, dict) else {}
            target, beside = self.at(node["$ref"]), {k: node[k] for k in node if k != "$ref"}
            node = beside | target if isinstance(target, dict) else target
        raise Inexpressible("a reference leads only to itself")


def _parse(content: bytes) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(content.removeprefix(b"\xef\xbb\xbf"))
    try:
        return _from_yaml(content)
    except yaml.YAMLError as error:
        raise ValueError(f"it is neither JSON nor YAML: {' '.join(str(error).split())}") from None


def _from_yaml(content: bytes) -> Any:
    """As YAML 1.2, which OpenAPI asks for: `no` and `2024-01-31` are text, and so is every key.

    Building from the parser's events is also four times as fast as `yaml.load`.
    """
    parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(content)
    items: list[Any] = []
    stack: list[tuple[list[Any], Any, int]] = []
    anchors: dict[str, tuple[Any, int]] = {}
    count, is_mapping = 0, False
    while (event := parser.get_event()) is not None:
        kind, began, count = type(event), count, count + 1
        if kind is yaml.ScalarEvent:
            is_text = event.style or event.tag or (is_mapping and len(items) % 2 == 0)
            value = event.value if is_text else _scalar(event.value)
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            stack.append((items, event, began))
            items, is_mapping = [], kind is yaml.MappingStartEvent
            continue
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            value = _mapping(items) if is_mapping else items
            items, event, began = stack.pop()
            is_mapping = bool(stack) and type(stack[-1][1]) is yaml.MappingStartEvent
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise ValueError(f"the alias *{event.anchor} comes before the end of its anchor")
            value, size = anchors[event.anchor]
            if (count := count + size) > _MAX_NODES:
                raise ValueError("its aliases make it too large")
        else:
            continue
        if event.anchor and kind is not yaml.AliasEvent:
            anchors[event.anchor] = value, count - began
        items.append(value)
    return items[0] if items else None


def _scalar(text: str) -> Any:
    if len(text) < 6 and text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if number := _NUMBER.fullmatch(text):
        return float(text) if number[2] or number[3] else int(text)
    return text


def _mapping(items: list[Any]) -> dict[str, Any]:
    own = dict(zip(map(str, items[::2]), items[1::2], strict=True))
    merged = own.pop("<<", [])
    for source in merged if isinstance(merged, list) else [merged]:
        own = source | own if isinstance(source, dict) else own
    return own
