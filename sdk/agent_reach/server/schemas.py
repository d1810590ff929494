"""JSON Schemas, compiled. The registry and the routers use the same validator, so they agree."""

from itertools import islice
from typing import Any

import jsonschema_rs

from agent_reach.protocol import codec
from agent_reach.protocol.errors import FieldError
from agent_reach.protocol.manifest import JsonSchema

_MAX_ERRORS = 5
_MAX_DETAIL = 240
# The validator finds every error before it returns the first, so a large value is asked for one.
_THOROUGH_UP_TO_BYTES = 64 * 1024


class Schema:
    """Raises ValueError if the schema does not compile. Nothing is ever fetched."""

    __slots__ = ("_validator", "accepts", "document")

    def __init__(self, document: JsonSchema) -> None:
        self.document = document
        self._validator = jsonschema_rs.validator_for(
            document, validate_formats=False, offline=True
        )
        self.accepts = self._validator.is_valid

    def errors(self, value: Any) -> list[FieldError]:
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as first:
            if len(codec.to_json(value)) > _THOROUGH_UP_TO_BYTES:
                return [field_error(first)]
            return list(map(field_error, islice(self._validator.iter_errors(value), _MAX_ERRORS)))
        return []


def field_error(error: jsonschema_rs.ValidationError) -> FieldError:
    path = list(error.instance_path)
    if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Required):
        path.append(error.kind.property)
    elif isinstance(error.kind, jsonschema_rs.ValidationErrorKind.AdditionalProperties):
        path.append(error.kind.unexpected[0])
    return FieldError(codec.pointer(path), shorten(error.message))


def shorten(message: str) -> str:
    """Validators quote the value first and say what is wrong last, so cut the middle."""
    half = _MAX_DETAIL // 2
    return message if len(message) <= _MAX_DETAIL else f"{message[:half]} … {message[-half:]}"
