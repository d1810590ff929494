"""What `Annotated` says, in one vocabulary, whichever library's words it uses.

Libraries are recognised by their objects, so none is imported. Metadata of any other library, such
as a LangGraph reducer, says nothing about JSON and is left to that library, as PEP 593 asks.
"""

import copy
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
from msgspec import UNSET

from agent_reach.protocol.hints.constraints import RULES, Constraint
from agent_reach.protocol.hints.definitions import Schema
from agent_reach.protocol.hints.introspection import (
    FIELD_SPECIFIERS,
    constant_of,
    is_field_info,
    is_given,
    is_pydantic,
)
from agent_reach.protocol.hints.patterns import text_of

_DESCRIPTIVE = "title", "description", "examples"


class Metadata:
    def __init__(self, items: Iterable[Any]) -> None:
        self.keywords: Schema = {}
        self.schema_editors: list[Callable[[Schema], None]] = []
        self.constraints: list[Constraint] = []
        self.strict = False
        self.discriminator: Any = None
        # The constraints and pydantic's own items, in order, each beside its source.
        self.steps: list[tuple[Constraint | None, Any]] = []

        # These mean something only on a parameter or a field.
        self.input_keys: list[str] = []
        self.output_key: str | None = None
        self.excluded = False
        self.make_default: Callable[[dict[str, Any]], Any] | None = None  # from the earlier fields
        self.shown_default: Any = UNSET
        self.validates_default = False

        for item in items:
            self._add(item)

    @property
    def needs_pydantic(self) -> bool:
        return any(constraint is None for constraint, _ in self.steps)

    @property
    def needs_field(self) -> bool:
        return bool(self.input_keys or self.output_key or self.excluded or self.make_default)

    @property
    def is_empty(self) -> bool:
        has_rules = self.steps or self.needs_field or self.strict or self.discriminator
        return not (has_rules or self.keywords or self.schema_editors)

    def _add(self, item: Any) -> None:
        if isinstance(item, str):
            self.keywords.setdefault("description", item)
        elif type(item).__name__ in ("Doc", "DocInfo"):
            self.keywords["description"] = item.documentation
        elif type(item).__name__ == "deprecated":
            self.keywords["deprecated"] = True
        elif isinstance(item, msgspec.Meta):
            self._describe(item, item.extra_json_schema)
            for name in RULES:
                if (limit := getattr(item, name, None)) is not None:
                    self._constrain(name, limit, item)
        elif isinstance(item, FIELD_SPECIFIERS):
            self._add_specifier(item)
        elif is_field_info(item):
            self._add_field_info(item)
        elif getattr(type(item), "__is_annotated_types_grouped_metadata__", False):
            for each in item:
                self._add(each)
        elif is_pydantic(item):
            self._add_pydantic(item)
        elif (library := sys.modules.get("annotated_types")) and isinstance(
            item, library.BaseMetadata | library.Not
        ):
            self._add_annotated_type(item, library)

    def _describe(self, item: Any, extra: Any) -> None:
        given = {name: each for name in _DESCRIPTIVE if (each := getattr(item, name)) is not None}
        self.keywords |= given
        if callable(extra):
            self.schema_editors.append(extra)
        elif extra:
            self.keywords |= extra

    def _constrain(self, name: str, limit: Any, item: Any) -> None:
        self.constraints.append(Constraint(name, limit))
        self.steps.append((self.constraints[-1], item))

    def _add_specifier(self, field: Any) -> None:
        """`msgspec.field` or `dataclasses.field`."""
        if field.name:
            self.input_keys, self.output_key = [field.name], field.name
        if is_given(field.default_factory):
            self.make_default = lambda _: field.default_factory()
            self.shown_default = constant_of(field.default_factory)
        elif is_given(field.default):
            self.make_default = lambda _: copy.deepcopy(field.default)
            self.shown_default = field.default

    def _add_field_info(self, field: Any) -> None:
        if not hasattr(field, "metadata"):
            raise TypeError("this Field is pydantic 1's; use pydantic 2's")
        for name in ("exclude_if", "field_title_generator", "init_var"):
            if getattr(field, name, None):
                raise TypeError(f"Field({name}=…) works only inside a pydantic model")
        self._describe(field, field.json_schema_extra)
        if getattr(field, "deprecated", None):
            self.keywords["deprecated"] = True
        for item in field.metadata:
            self._add(item)
        self.discriminator = field.discriminator or self.discriminator
        if alias := field.validation_alias or field.alias:
            self.input_keys = [_key(each) for each in getattr(alias, "choices", [alias])]
        self.output_key = field.serialization_alias or field.alias or self.output_key
        self.excluded |= bool(field.exclude)
        self.validates_default |= bool(field.validate_default)
        if not field.is_required():
            factory = field.default_factory
            self.shown_default = constant_of(factory) if factory else field.default
            self.make_default = lambda earlier: (
                factory(earlier)
                if getattr(field, "default_factory_takes_validated_data", False)
                else field.get_default(call_default_factory=True)
            )

    def _add_pydantic(self, item: Any) -> None:
        match type(item).__name__:
            case "Strict":
                self.strict = item.strict
            case "Discriminator":
                self.discriminator = item.discriminator if type(item.discriminator) is str else item
            case "FailFast":
                pass  # the first fault always ends the reading
            case _:
                self.steps.append((None, item))
                # Only published: pydantic checks it, since its dialect is not that of `re`.
                if isinstance(pattern := getattr(item, "pattern", None), str | re.Pattern):
                    self.constraints.append(Constraint("pattern", text_of(pattern)))

    def _add_annotated_type(self, item: Any, library: Any) -> None:
        if isinstance(item, library.Timezone):
            zone = ZoneInfo(item.tz) if isinstance(item.tz, str) else item.tz
            self._constrain("tz", zone is ... if zone in (..., None) else zone, item)
        elif isinstance(item, library.Not):
            self._constrain("func", item, item)
        elif type(item).__name__ == "Unit":
            self.keywords["x-unit"] = item.unit
        elif names := [name for name in RULES if hasattr(item, name)]:
            for name in names:
                self._constrain(name, getattr(item, name), item)
        else:
            raise TypeError(f"{item!r} is a constraint that is not known; use Predicate")


def _key(alias: Any) -> str:
    key, *deeper = getattr(alias, "path", [alias])
    if deeper:
        raise TypeError(f"a schema cannot show {alias!r}; take the whole of {key!r} instead")
    return str(key)
