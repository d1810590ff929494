"""One table of constraints, from which both the check and the schema's keyword come."""

import operator
import re
from collections.abc import Callable, Sized
from datetime import datetime, time
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from fractions import Fraction
from numbers import Number
from types import NoneType
from typing import Any, NamedTuple

from msgspec import ValidationError

from agent_reach.protocol.hints.definitions import Schema, branches
from agent_reach.protocol.hints.patterns import portable

_EXACT = Context(prec=MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX)


class _Rule(NamedTuple):
    words: str
    holds: Callable[[Any, Any], Any]  # for a value and a limit
    suits: Callable[[type, Any], bool]  # a class and a limit
    keywords: dict[str, str] = {}  # by JSON type


def _are_numbers(cls: type, limit: Any) -> bool:
    return issubclass(cls, Number) and isinstance(limit, Number)


def _are_comparable(cls: type, limit: Any) -> bool:
    return _are_numbers(cls, limit) or type(limit) is cls


def _is_multiple(value: Any, limit: Any) -> bool:
    """By their digits, so that 0.3 is a multiple of 0.1.

    The caller chooses the exponent, so its power of ten is never written out.
    """
    step, scale = Fraction(str(limit)).as_integer_ratio()
    number = _EXACT.multiply(Decimal(str(value)), scale)
    if number.copy_abs() < abs(step):
        return not number
    if (exponent := int(number.as_tuple().exponent)) > 0:
        number = _EXACT.multiply(_EXACT.scaleb(number, -exponent), pow(10, exponent, abs(step)))
    return not _EXACT.remainder(number, step)


def _has_zone(value: datetime | time, zone: Any) -> bool:
    if isinstance(zone, bool):
        return zone == (value.tzinfo is not None)
    return value.utcoffset() == value.replace(tzinfo=zone).utcoffset()


def _numeric(words: str, holds: Any, keyword: str, suits: Any = _are_comparable) -> _Rule:
    return _Rule(words, holds, suits, {"integer": keyword, "number": keyword})


def _length(words: str, compare: Any, end: str) -> _Rule:
    keywords = {"string": f"{end}Length", "array": f"{end}Items", "object": f"{end}Properties"}
    return _Rule(words, lambda value, limit: compare(len(value), limit), _of(Sized), keywords)


def _of(*bases: type) -> Callable[[type, Any], bool]:
    return lambda cls, _: issubclass(cls, bases)


# msgspec, pydantic and annotated_types agree on these names.
RULES = {
    "gt": _numeric("be greater than {}", operator.gt, "exclusiveMinimum"),
    "ge": _numeric("be at least {}", operator.ge, "minimum"),
    "lt": _numeric("be less than {}", operator.lt, "exclusiveMaximum"),
    "le": _numeric("be at most {}", operator.le, "maximum"),
    "multiple_of": _numeric("be a multiple of {}", _is_multiple, "multipleOf", _are_numbers),
    "min_length": _length("have a length of at least {}", operator.ge, "min"),
    "max_length": _length("have a length of at most {}", operator.le, "max"),
    "pattern": _Rule(
        "match {}", lambda value, limit: re.search(limit, value), _of(str), {"string": "pattern"}
    ),
    "tz": _Rule("be in the time zone {}", _has_zone, _of(datetime, time)),
    "func": _Rule("satisfy {}", lambda value, predicate: predicate(value), _of(object)),
}


class Constraint(NamedTuple):
    name: str
    limit: Any

    def __str__(self) -> str:
        if self.name == "tz" and isinstance(self.limit, bool):
            return f"have {'a' if self.limit else 'no'} time zone"
        limit = self.limit
        if self.name == "func":  # whose repr differs between replicas
            limit = getattr(limit, "__name__", "<lambda>").replace("<lambda>", "its predicate")
        return RULES[self.name].words.format(limit)

    def require_suits(self, classes: tuple[type, ...]) -> None:
        for cls in classes:
            if cls not in (object, NoneType) and not RULES[self.name].suits(cls, self.limit):
                raise TypeError(f"{self.name}={self.limit!r} does not apply to {cls.__name__}")

    def check(self, value: Any) -> Any:
        """None passes, so that a constraint on `int | None` is one on the integer."""
        limit = self.limit
        if isinstance(value, Decimal) and isinstance(limit, float):
            limit = Decimal(str(limit))  # the float 0.1 is a little more than a tenth
        try:
            holds = value is None or RULES[self.name].holds(value, limit)
        except (TypeError, ValueError, ArithmeticError, AttributeError):
            holds = False
        if not holds:
            raise ValidationError(f"Must {self}")
        return value

    def publish(self, schema: Schema) -> None:
        """Where JSON Schema has no keyword, as for the least date, the description says it."""
        if self.name in ("gt", "ge", "lt", "le", "multiple_of"):
            schema.pop(self.name, None)  # after a validator, pydantic takes it for a keyword
        members = [each for each in branches(schema) if each.get("type") != "null"]
        added = [self._add_keywords(each) for each in members]
        if not all(added):
            add_sentence(schema, f"Must {self}.")

    def _add_keywords(self, schema: Schema) -> bool:
        limit: Any = float(self.limit) if isinstance(self.limit, Decimal) else self.limit
        if type(limit) not in (int, float, str) or (type(limit) is str) != (self.name == "pattern"):
            return False
        if self.name == "pattern" and (limit := portable(limit)) is None:
            return False
        by_type = RULES[self.name].keywords
        if schema.get("contentEncoding") == "base64" and self.name.endswith("length"):
            limit = 4 * ((limit + 2) // 3)
        keywords = [each for kind, each in by_type.items() if kind in schema.get("type", kind)]
        for keyword in keywords:
            if schema.setdefault(keyword, limit) != limit:
                schema["allOf"] = [*schema.get("allOf", ()), {keyword: limit}]
        return bool(keywords)


def add_sentence(schema: Schema, sentence: str) -> None:
    if sentence not in (description := schema.get("description", "")):
        schema["description"] = f"{description} {sentence}".lstrip()
