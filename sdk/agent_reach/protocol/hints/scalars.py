"""The types that people write in more ways than msgspec's schema or its parser allows."""

import re
from datetime import datetime, time
from decimal import Decimal
from typing import Any

import msgspec

from agent_reach.protocol.hints.definitions import Definitions, Schema
from agent_reach.protocol.hints.shapes import Plain, Shape

_UP_TO_MINUTES = re.compile(r"^((?:\d{4}-\d\d-\d\d[Tt ])?\d\d:\d\d)(?!:)")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class _Decimal(Plain):
    def schema(self, defs: Definitions) -> Schema:
        text = super().schema(defs)
        return {"anyOf": [{"type": "number"}, text]} if defs.mode == "validation" else text

    def read(self, value: Any, strict: bool = False) -> Any:
        if not (number := super().read(value, strict)).is_finite():
            raise msgspec.ValidationError("Must be a finite number")
        return number


class _Clock(Plain):
    """As in pydantic, the seconds may be left out, and a date stands for its midnight."""

    def __init__(self, hint: type, format_name: str) -> None:
        self._format = format_name
        super().__init__(hint)

    def schema(self, defs: Definitions) -> Schema:
        schema = super().schema(defs)  # an output may lack the time zone that the format promises
        return schema | {"format": self._format} if defs.mode == "validation" else schema

    def read(self, value: Any, strict: bool = False) -> Any:
        if isinstance(value, str) and not strict:
            value = f"{value}T00:00" if _DATE.fullmatch(value) else value
            value = _UP_TO_MINUTES.sub(r"\1:00", value)
        return super().read(value, strict)


SCALARS: dict[type, Shape] = {
    Decimal: _Decimal(Decimal),
    datetime: _Clock(datetime, "date-time"),
    time: _Clock(time, "time"),
}
