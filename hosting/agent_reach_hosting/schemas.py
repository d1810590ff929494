"""JSON Schemas, compiled. The registry and the routers use the same validator, so they agree."""

import re
from collections.abc import Callable
from datetime import datetime, time
from functools import partial
from itertools import islice
from typing import Any

import jsonschema_rs

from agent_reach.protocol import codec
from agent_reach.protocol.errors import FieldError
from agent_reach.protocol.manifest import JsonSchema
from agent_reach_hosting.schema_cost import is_walkable
from agent_reach_hosting.schema_errors import field_errors

_MAX_ERRORS = 5
_MAX_DETAIL = 240
# The validator finds every error before it returns the first, so a large value is asked for one.
_THOROUGH_UP_TO_BYTES = 64 * 1024
_SPARE_STEPS = 20_000
_REFERENCE = re.compile(rb'"\$(?:ref|dynamicRef|recursiveRef)":"((?:[^"\\]|\\.)*)"')
# Compiling takes time with the square of their number, and holds the GIL meanwhile.
_MAX_REFERENCES = 2000


def _parses(parse: Callable[[str], object], text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True


# These formats demand an offset, which the types that they are made from do not.
_LOCAL_TIMES: dict[str, Callable[[str], bool]] = {
    "date-time": partial(_parses, datetime.fromisoformat),
    "time": partial(_parses, time.fromisoformat),
}


class Schema:
    """Raises ValueError if the schema does not compile. Nothing is ever fetched."""

    __slots__ = ("_refers", "_validator", "accepts", "document")

    def __init__(self, document: JsonSchema, *, checks_formats: bool = False) -> None:
        references = set(_REFERENCE.findall(codec.to_json(document)))
        if len(references) > _MAX_REFERENCES:
            raise ValueError(f"the schema has more than {_MAX_REFERENCES} different references")
        self.document = document
        self._validator = jsonschema_rs.validator_for(
            document, formats=_LOCAL_TIMES, validate_formats=checks_formats, offline=True
        )
        self.accepts = self._validator.is_valid
        self._refers = bool(references)

    def errors(self, value: Any) -> list[FieldError]:
        if self.accepts(value):
            return []
        size = len(codec.to_json(value))
        if self._refers and not is_walkable(self.document, value, _SPARE_STEPS + size // 2):
            return [FieldError("", "does not fit the schema, which branches too much to say where")]
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as first:
            errors = [first] if size > _THOROUGH_UP_TO_BYTES else self._validator.iter_errors(value)
            faults = (fault for error in errors for fault in field_errors(error))
            return list(map(_shortened, islice(faults, _MAX_ERRORS)))
        return []


def field_error(error: jsonschema_rs.ValidationError) -> FieldError:
    return _shortened(field_errors(error)[0])


def _shortened(error: FieldError) -> FieldError:
    return FieldError(error.pointer, shorten(error.detail))


def shorten(message: str) -> str:
    """Validators quote the value first and say what is wrong last, so cut the middle."""
    half = _MAX_DETAIL // 2
    return message if len(message) <= _MAX_DETAIL else f"{message[:half]} … {message[-half:]}"
