"""A question's JSON Schema as a form, and what was typed there as the answer. No I/O.

A control only turns text into a value of its type. Whether that value fits is the router's to say,
so the form cannot disagree with the schema, and what has no control of its own is typed as JSON.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import UNSET

from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest
from agent_reach_hosting.settings.targets import REDACTED
from agent_reach_registry.console.formats import brief, json_text
from agent_reach_registry.console.outline import limits, listed, properties, resolved

Kind = Literal["text", "number", "choice", "json"]

_MAX_CONTROLS = 24  # fewer than the fields that a form may post
_MAX_CHOICES = 200
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d00")  # as much of the world writes them
_KINDS: dict[str, Kind] = {"string": "text", "integer": "number", "number": "number"}
_NOT_FLAT = {"anyOf", "oneOf", "allOf", "enum", "const", "patternProperties"}


@dataclass(frozen=True)
class Control:
    name: str  # in the form. A property's own could be `csrf`
    key: str | None  # the property; None for the answer as a whole
    label: str
    hint: str
    kind: Kind
    choices: dict[str, str]  # how each reads, by its JSON
    initial: str
    if_blank: Any  # UNSET to leave it out
    is_required: bool  # so it may not be blank

    def read(self, typed: str, max_nesting: int) -> Any:
        if not typed.strip():
            if self.is_required:
                raise self._refusal("is needed")
            return self.if_blank
        if self.kind == "text":
            return typed.replace("\r\n", "\n")
        if self.kind == "number":
            return self._number(typed)
        try:
            return codec.parse(typed.encode(), object, max_nesting)
        except InvalidRequest as error:
            raise self._refusal(error.detail.removeprefix("the body ")) from None

    def _number(self, typed: str) -> float:
        if typed != self.initial and _MAYBE_THOUSANDS.fullmatch(typed.strip()):
            whole, decimal = typed.strip().replace(".", ""), f"{typed.strip()}0"
            raise self._refusal(f"could mean two things; write {whole} or {decimal}")
        for kind in (int, float):  # a float would round a long integer
            try:
                if abs(number := kind(typed)) < math.inf:
                    return number
            except ValueError:
                continue
        raise self._refusal("is not a number; write it as in 1234.5")

    def _refusal(self, fault: str) -> InvalidRequest:
        return InvalidRequest("invalid_answer", f"“{self.label}” {fault}")


def controls(schema: Any) -> list[Control]:
    """One for each property of an object that lists them all, and otherwise one for the whole."""
    node = resolved(schema, schema)
    fields, required = properties(node), listed(node, "required")
    is_flat = (
        node.get("type", "object") == "object"
        and 0 < len(fields) <= _MAX_CONTROLS
        and all(isinstance(each, str) and each in fields for each in required)
        and not node.keys() & _NOT_FLAT
        and node.get("additionalProperties", False) in (True, False)
    )
    if not is_flat:
        return [_control("answer", None, node, schema, is_required=True)]
    return [
        _control(
            f"answer-{index}", key, resolved(each, schema), schema, is_required=key in required
        )
        for index, (key, each) in enumerate(fields.items())
    ]


def answer_in(form: Mapping[str, str], schema: Any, max_nesting: int) -> Any:
    given = {each.key: each.read(form.get(each.name, ""), max_nesting) for each in controls(schema)}
    if None in given:
        return given[None]
    return {key: value for key, value in given.items() if value is not UNSET}


def _control(
    name: str, key: str | None, node: dict[str, Any], root: Any, *, is_required: bool
) -> Control:
    node, is_nullable = _without_null(node, root)
    choices, default = _choices(node), node.get("default")
    if REDACTED in json_text(default):  # or the mask would be sent as the answer
        default = None
    kind: Kind = "choice" if choices else _KINDS.get(str(node.get("type")), "json")
    initial = "" if default is None else json_text(default, indent=0)
    if kind == "text" and isinstance(default, str):
        initial = default
    # To leave out a field that was cleared would bring its default back.
    if_blank: Any = UNSET
    if is_nullable and (is_required or default is not None):
        if_blank = None
    elif kind == "text" and isinstance(default, str):
        if_blank = ""
    label = "Answer" if key is None else brief(node.get("title") or key, 80)
    notes = limits({word: each for word, each in node.items() if word != "default"})
    hint = " · ".join(filter(None, [brief(node.get("description", "")), *notes]))
    is_required = is_required and if_blank is UNSET
    return Control(name, key, label, hint, kind, choices, initial, if_blank, is_required)


def _without_null(node: dict[str, Any], root: Any) -> tuple[dict[str, Any], bool]:
    """`X | None` as X, in either of its spellings."""
    kinds = listed(node, "type")
    if len(kinds) == 2 and "null" in kinds:
        return node | {"type": kinds[1 - kinds.index("null")]}, True
    branches = [resolved(each, root) for each in listed(node, "anyOf") or listed(node, "oneOf")]
    others = [each for each in branches if each.get("type") != "null"]
    if len(branches) == 2 and len(others) == 1:
        return others[0] | node, True
    return node, False


def _choices(node: dict[str, Any]) -> dict[str, str]:
    values = [node["const"]] if "const" in node else listed(node, "enum")
    if not values and node.get("type") == "boolean":
        values = [True, False]
    if len(values) > _MAX_CHOICES:
        return {}
    return {
        json_text(each, indent=0): ("Yes" if each else "No") if type(each) is bool else brief(each)
        for each in values
    }
