"""Whatever a hint says, in whichever library's words, holds in the schema and in the call."""

import enum
import operator
import random
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from time import process_time
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)

import annotated_types as at
import attrs
import msgspec
import pydantic
import pydantic.v1
import pytest
from msgspec import Meta
from pydantic import AfterValidator, AliasChoices, AliasPath, BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import Doc, TypeAliasType

from agent_reach import Handoff
from agent_reach.protocol import hints
from tests.docs.running import output_of
from tests.sdk.signatures import REFUSED, relay

T = TypeVar("T")
Small = Annotated[int, Field(le=5)]
Doubled = Annotated[int, AfterValidator(lambda value: value * 2)]


@dataclass(frozen=True)
class Line:
    """One line of an order."""

    unit_count: int = Field(1, le=5, alias="unitCount")


class Options(TypedDict):
    count: Small
    note: NotRequired[Annotated[str, at.MaxLen(2)]]


class Tagged(msgspec.Struct, tag="t", rename="camel", forbid_unknown_fields=True):
    unit_count: Small
    share: Annotated[float, Meta(le=1)] = 1.0


class Pair(NamedTuple):
    left: Small
    right: int = 0


@attrs.define
class Attributed:
    _count: Small
    more: list[int] = attrs.Factory(list)


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class SmallBox(Box[Small]): ...


@dataclass
class Tree:
    size: Small
    children: list["Tree"] = field(default_factory=list)


@pydantic.dataclasses.dataclass
class Validated:
    count: int = Field(le=5, serialization_alias="n")


@dataclass
class Cat:
    kind: Literal["cat"] = "cat"


@dataclass
class Dog:
    kind: Literal["dog"] = "dog"


class Hen(pydantic.BaseModel):
    kind: Literal["hen"] = "hen"


class Fox(pydantic.BaseModel):
    kind: Literal["fox"]


class Colour(enum.Enum):
    RED = "red"


class ByName(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(populate_by_name=True)
    full_name: str = Field(alias="fullName")


class Either(pydantic.BaseModel):
    value: int = Field(validation_alias=AliasChoices("a", "b"))


Named = make_dataclass("Person", [("name", str)])
Aged = make_dataclass("Person", [("name", str), ("age", int)])


@pytest.mark.parametrize(
    ("hint", "good", "arrives_as", "bad"),
    [
        (Small, 5.0, 5, 6),
        (Annotated[int, at.Interval(gt=0, lt=3)], 2, 2, 3),
        (Annotated[float, at.MultipleOf(0.1)], 0.3, 0.3, 0.35),
        (Annotated[int | None, Meta(ge=1)], None, None, 0),
        (Annotated[int, Meta(ge=1), Field(le=5)], 1, 1, 0),
        (Annotated[Small, Field(le=9)], 5, 5, 6),
        (Annotated[str | None, Field(pattern=r"^\p{L}+$")], "é", "é", "1"),
        (Annotated[str | list[int], at.Len(1, 2)], [1], [1], "abc"),
        (Annotated[dict[str, int], Field(max_length=1)], {"a": 1}, {"a": 1}, {"a": 1, "b": 2}),
        (Annotated[bytes, Field(max_length=3)], "/wAA", b"\xff\0\0", "/wAAAA=="),
        (Annotated[bytes, AfterValidator(bytes.upper)], "YQ==", b"A", 1),
        (Annotated[Any, Field(le=5)], 5, 5, 6),
        (Annotated[int, operator.add], 1, 1, "one"),
        (pydantic.PositiveInt, 1, 1, 0),
        (pydantic.constr(strip_whitespace=True, min_length=1), " a", "a", ""),
        (pydantic.conlist(Line, min_length=1), [{}], [Line(1)], []),
        (pydantic.Base64Bytes, "YQ==", b"a", 1),
        (pydantic.JsonValue | Small, {"a": [1]}, {"a": [1]}, REFUSED),
        (Annotated[Doubled, Field(le=10)], 3, 6, 11),
        (Annotated[int, Meta(le=5), AfterValidator(str)], 5, "5", 6),
        (Annotated[list[Line] | None, at.MinLen(1), AfterValidator(bool)], None, False, []),
        (Annotated[Line, BeforeValidator(lambda value: value)], {}, Line(1), {"unitCount": 6}),
        (NewType("Count", Small), 5, 5, 6),
        (TypeAliasType("Some", list[T], type_params=(T,))[Small], [5], [5], [6]),
        (Sequence[Small | None], [None, 5], [None, 5], [6]),
        (frozenset[Line], [{}], frozenset([Line(1)]), [{"unitCount": 6}]),
        (tuple[Small, str], [5, ""], (5, ""), [5]),
        (tuple[Small, ...], [5], (5,), [6]),
        (Mapping[Annotated[str, at.MaxLen(1)], Small], {"a": 5}, {"a": 5}, {"ab": 5}),
        (dict[Colour, Small], {"red": 5}, {Colour.RED: 5}, {"blue": 5}),
        (dict[int, Small], {"1": 5}, {1: 5}, {"1": 6}),
        (Small | str, "2", "2", 6),
        (list[int] | list[str], ["1"], ["1"], [None]),
        (Line, {"unitCount": 2}, Line(2), {"unitCount": 6}),
        (Options, {"count": 5}, {"count": 5}, {"count": 5, "note": "abc"}),
        (Tagged, {"type": "t", "unitCount": 5}, Tagged(5), {"type": "t", "unitCount": 5, "x": 1}),
        (Tagged, {"type": "t", "unitCount": 5}, Tagged(5), {"type": "u", "unitCount": 5}),
        (Pair, [5], Pair(5), [5, 0, 0]),
        (Attributed, {"_count": 5}, Attributed(5), {"_count": 6}),
        (Box[Small], {"item": 5}, Box(5), {"item": 6}),
        (SmallBox, {"item": 5}, SmallBox(5), {"item": 6}),
        (Tree, {"size": 1}, Tree(1), {"size": 1, "children": [{"size": 6}]}),
        (Validated, {"count": 5}, Validated(5), {"count": 6}),
        (Named | Aged, {"name": "A", "age": 1}, Aged("A", 1), {"age": 1}),
        (Hen | Fox, {"kind": "fox"}, Fox(kind="fox"), {"kind": "cow"}),
        (ByName, {"full_name": "A"}, ByName(fullName="A"), {}),
        (ByName, {"fullName": "A"}, ByName(fullName="A"), {"full_name": 1}),
        (Either, {"b": 1}, Either(a=1), {"value": 1}),
        (Decimal, 19.99, Decimal("19.99"), None),
        (Box[Decimal], {"item": 19.99}, Box(Decimal("19.99")), {"item": []}),
        (Annotated[Decimal, Field(gt=0)], 12.5, Decimal("12.5"), 0),
        (Annotated[Decimal, Field(ge=0.1)], 0.1, Decimal("0.1"), 0.09),
        (Annotated[Decimal, Field(multiple_of=Decimal("0.01"))], 19.99, Decimal("19.99"), 0.001),
        (datetime, "2027-01-05T10:00", datetime(2027, 1, 5, 10), None),
        (datetime, "2027-01-05T10:00Z", datetime(2027, 1, 5, 10, tzinfo=UTC), None),
        (datetime, "2027-01-05", datetime(2027, 1, 5), None),
        (datetime | date, "2027-01-05", date(2027, 1, 5), None),
        (list[time], ["10:30", "10:30:05"], [time(10, 30), time(10, 30, 5)], [1]),
        (int | SkipJsonSchema[None], 1, 1, "one"),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}, Dog(), {}),
        (Annotated[Hen | Fox | None, Field(discriminator="kind")], {"kind": "hen"}, Hen(), {}),
    ],
)
def test_the_schema_and_the_call_both_hold_to_a_hint(hint, good, arrives_as, bad):
    skill = relay(hint)
    assert skill.admits({"value": good})
    for arrived in (skill.call({"value": good}), hints.convert(good, hint)):
        assert (arrived, type(arrived)) == (arrives_as, type(arrives_as))
    if bad is not REFUSED:
        assert not skill.admits({"value": bad})
        assert skill.call({"value": bad}) is REFUSED


@pytest.mark.parametrize(
    ("hint", "good", "bad", "description"),
    [
        (
            Annotated[date, Field(ge=date(2030, 1, 1))],
            "2030-01-01",
            "2029-12-31",
            "be at least 2030-01-01",
        ),
        (Annotated[Decimal, at.Gt(0)], "0.1", "0", "be greater than 0"),
        (at.LowerCase[str], "a", "A", "satisfy islower"),
        (
            Annotated[datetime, at.Timezone(...)],
            "2030-01-01T00:00:00Z",
            "2030-01-01T00:00:00",
            "have a time zone",
        ),
        (
            Annotated[datetime, at.Timezone(UTC)],
            "2030-01-01T00:00:00Z",
            "2030-01-01T00:00:00+01:00",
            "be in the time zone UTC",
        ),
        (Decimal, "1", "NaN", None),
        (Decimal, "1", "-Infinity", None),
        (time, "10:30", "25:00", None),
        (Annotated[int, Field(strict=True)], 1, 1.0, None),
        (pydantic.HttpUrl, "https://example.com/", "ftp://example.com/", None),
        (pydantic.condecimal(max_digits=2), "1.5", "1.55", None),
        (dict[pydantic.PositiveInt, str], {"1": ""}, {"0": ""}, None),
    ],
)
def test_the_call_checks_what_a_schema_has_no_keyword_for(hint, good, bad, description):
    skill = relay(hint)
    assert skill.admits({"value": good})
    assert skill.call({"value": good}) is not REFUSED
    assert skill.call({"value": bad}) is REFUSED
    assert skill.fields["value"].get("description") == (description and f"Must {description}.")


def test_a_time_states_its_form():
    assert hints.schema_of(datetime) == {"type": "string", "format": "date-time"}
    assert hints.schema_of(time) == {"type": "string", "format": "time"}


@pytest.mark.parametrize(
    ("value", "step", "fits"),
    [
        ("1e-90000000", "0.01", False),
        ("1e90000000", "0.01", True),
        ("1e90000000", "3", False),
        ("0e-90000000", "3", True),
        ("-1.500", "0.25", True),
        ("1.51", "0.25", False),
        ("12e2", "400", True),
        pytest.param("3" * 500_000, "3", True, id="long"),
    ],
)
def test_a_multiple_is_told_at_once_whatever_its_size(value, step, fits):
    skill, started = relay(Annotated[Decimal, Field(multiple_of=Decimal(step))]), process_time()
    assert (skill.call({"value": value}) is not REFUSED) == fits
    assert process_time() - started < 1


@pytest.mark.parametrize(
    ("pattern", "good", "bad", "published"),
    [
        (r"^\w+$", "Müller", "a b", None),
        (r"^[\d-]+$", "٣-3", "a", None),
        (r"^a\sb$", "a\x85b", "ab", None),
        (re.compile("^[a-z]+$", re.IGNORECASE), "AB", "1", None),
        (re.compile(r"a{,2}b\Z"), "b", "bc", None),
        (r"^a.[.]$", "a\r.", "a\n.", r"^a[^\n][.]$"),
        (r"^(?:[A-Z]{2}|\.)$", "DE", "de", r"^(?:[A-Z]{2}|\.)$"),
    ],
)
def test_a_pattern_matches_as_it_does_in_python(pattern, good, bad, published):
    if not isinstance(pattern, str) and tuple(map(int, pydantic.VERSION.split(".")[:2])) < (2, 8):
        pytest.skip("this pydantic drops or refuses a compiled pattern")
    text = Annotated[str, Field(pattern=pattern, description="A name.")]
    model = type("Guest", (pydantic.BaseModel,), {"__annotations__": {"name": text}})
    cases = [(text, str), (model, lambda name: {"name": name})]
    cases.append((dict[text, int], lambda name: {name: 1}))
    if isinstance(pattern, str):
        cases.append((Box[Annotated[str, Meta(pattern=pattern)]], lambda name: {"item": name}))
    for hint, make in cases:
        skill = relay(hint, returns=hint)
        assert skill.admits({"value": make(good)})
        assert skill.send(skill.call({"value": make(good)})) == make(good)
        assert skill.call({"value": make(bad)}) is skill.send(make(bad)) is REFUSED
    for schema in (hints.schema_of(text), hints.schema_of(model)["properties"]["name"]):
        assert schema.get("pattern") == published
        assert schema["description"].startswith("A name. Must match") == (published is None)


def test_what_pydantic_skips_is_not_published_and_still_arrives():
    skill = relay(SkipJsonSchema[int], 1)
    assert (skill.fields, skill.call({"value": 2})) == ({}, 2)


def test_a_fault_names_its_place():
    skill = relay(dict[str, list[Line | None]])
    skill.call({"value": {"a": [None, {"unitCount": 6}]}})
    assert skill.fault == "Must be at most 5 - at `$.value.a[1].unitCount`"


@pytest.mark.parametrize(
    ("metadata", "keywords"),
    [
        (
            Field(title="T", description="D", examples=[1]),
            {"title": "T", "description": "D", "examples": [1]},
        ),
        (Field(json_schema_extra={"x": 1}), {"x": 1}),
        (Field(json_schema_extra=lambda schema: schema.update(x=1)), {"x": 1}),
        (Meta(title="T", gt=0), {"title": "T", "exclusiveMinimum": 0}),
        ("D", {"description": "D"}),
        (Doc("D"), {"description": "D"}),
    ],
)
def test_what_describes_a_value_is_published(metadata, keywords):
    assert hints.schema_of(Annotated[int, metadata]) == {"type": "integer"} | keywords


@pytest.mark.parametrize(
    ("hint", "default", "arrives_as", "shown"),
    [
        (int, 20, 20, {"default": 20}),
        (Colour, Colour.RED, Colour.RED, {"default": "red"}),
        (frozenset[str], frozenset("cab"), frozenset("abc"), {"default": ["a", "b", "c"]}),
        (int | None, None, None, {"default": None}),
        (int, None, None, {}),
        (float, float("inf"), float("inf"), {}),
        (Any, print, print, {}),
        pytest.param(str, "x" * 2000, "x" * 2000, {}, id="long"),
        (pydantic.SecretStr, pydantic.SecretStr("key"), pydantic.SecretStr("key"), {}),
        (str, Field(default="en"), "en", {"default": "en"}),
        (Annotated[str, Field(default="en")], Field(min_length=2), "en", {"default": "en"}),
        (Annotated[str, Field(default="en")], "de", "de", {"default": "de"}),
        (list[int], Field(default_factory=list), [], {"default": []}),
        (int, Field(default_factory=lambda: 4), 4, {}),
        (Doubled, Field(2, validate_default=True), 4, {"default": 2}),
        (int, msgspec.field(default=3), 3, {"default": 3}),
        (list[int], msgspec.field(default_factory=list), [], {"default": []}),
        (list[int], field(default_factory=list), [], {"default": []}),
    ],
)
def test_a_default_arrives_and_is_shown_if_a_caller_could_send_it(hint, default, arrives_as, shown):
    skill = relay(hint, default)
    assert skill.call({}) == arrives_as
    assert skill.schema["required"] == []
    assert {key: each for key, each in skill.fields["value"].items() if key == "default"} == shown


class Trip(pydantic.BaseModel):
    names: list[int] = []


class Stops(NamedTuple):
    names: list[int] = []


@dataclass(eq=False)
class Crew:
    names: list[int]


@pytest.mark.parametrize(
    ("hint", "default", "payload"),
    [
        (list[int], [], {}),
        (list[int], Field([]), {}),
        (list[int], msgspec.field(default=[]), {}),
        (Trip, Trip(), {}),
        (Crew, Crew([]), {}),
        (Stops, None, {"value": []}),
    ],
)
def test_one_call_does_not_change_the_default_of_the_next(hint, default, payload):
    skill = relay(hint, default)
    first, second = (getattr(each, "names", each) for each in map(skill.call, [payload] * 2))
    first.append(1)
    assert second == []


@pytest.mark.parametrize(
    ("default", "keys"),
    [
        (Field(description="Has no default."), ["value"]),
        (Field(...), ["value"]),
        (Field(alias="from"), ["from"]),
        (Field(alias="to", validation_alias="from"), ["from"]),
        (Field(validation_alias=AliasChoices("a", AliasPath("b"))), ["a", "b"]),
        (msgspec.field(name="from"), ["from"]),
    ],
)
def test_a_field_with_no_default_is_required_under_its_alias(default, keys):
    skill = relay(int, default)
    assert list(skill.fields) == keys
    for key in {"value", "to", *keys}:
        assert skill.admits({key: 1}) == (key in keys)
        assert skill.call({key: 1}) == (1 if key in keys else REFUSED)


class Capped(pydantic.BaseModel):
    cents: Annotated[int, at.Predicate(lambda cents: cents <= 5)]


@dataclass
class Positive:
    cents: int

    def __post_init__(self):
        if self.cents <= 0:
            raise ValueError("too little")


class Sparse(msgspec.Struct, omit_defaults=True):
    cat: Cat
    lives: int = 9


@dataclass
class Account:
    name: str
    password: Annotated[str, Field(exclude=True)]


@pytest.mark.parametrize(
    ("hint", "output", "sent"),
    [
        (Small, 5, 5),
        (Small, 6, REFUSED),
        (at.LowerCase[str], "A", REFUSED),
        (list[Small] | Handoff[str], (5, 6), REFUSED),
        (Annotated[str | Handoff[str], at.MaxLen(1)], "ab", REFUSED),
        (list[Line] | None, [Line(2)], [{"unitCount": 2}]),
        (Line, {"unitCount": 2}, {"unitCount": 2}),
        (Cat | Line, Line(2), {"unitCount": 2}),
        (Annotated[Line, AfterValidator(lambda line: line)], Line(2), {"unitCount": 2}),
        (Account, Account("Ann", "secret"), {"name": "Ann"}),
        (Tagged, Tagged(5), {"type": "t", "unitCount": 5, "share": 1}),
        (Pair, Pair(5), [5, 0]),
        (Options, {"count": 5, "other": 1}, {"count": 5}),
        (Options, {"count": 5, "_files": []}, {"count": 5, "_files": []}),
        (Capped, {"cents": 5}, {"cents": 5}),
        (Capped, {"cents": 6}, REFUSED),
        (list[Capped] | None, [{"cents": 6}], REFUSED),
        (Positive, {"cents": 0}, REFUSED),
        (Sparse, Sparse(Cat()), {"cat": {"kind": "cat"}}),
        (pydantic.BaseModel, Hen(), {"kind": "hen"}),
        (int | SkipJsonSchema[None], None, None),
        (Options | dict[str, int], {"count": 5, "other": 1}, {"count": 5, "other": 1}),
        (Validated, Validated(5), {"n": 5}),
        (dict[str, pydantic.HttpUrl], {"a": "https://example.com"}, {"a": "https://example.com/"}),
        (pydantic.HttpUrl | None, "nowhere", REFUSED),
        (Annotated[int, pydantic.PlainSerializer(hex, return_type=str)], 255, "0xff"),
        (pydantic.Base64UrlBytes, b"\xff", "_w=="),
        (Annotated[list[str], BeforeValidator(lambda text: text.split())], ["a"], ["a"]),
        (Box[Hen], Box(Hen()), {"item": {"kind": "hen"}}),
        (Hen | Fox, Fox(kind="fox"), {"kind": "fox"}),
    ],
)
def test_an_output_is_checked_and_written_as_its_hint_says(hint, output, sent):
    assert relay(Any, returns=hint).send(output) == sent


@pytest.mark.parametrize(
    ("base", "define"),
    [
        (pydantic.BaseModel, None),
        (msgspec.Struct, None),
        (TypedDict, None),
        (object, dataclass),
        (object, attrs.define),
        (object, pydantic.dataclasses.dataclass),
    ],
)
def test_an_output_has_only_the_fields_that_its_hint_names(base, define):
    class Public(base):
        name: str

    Public = define(Public) if define else Public

    class Private(Public):
        ssn: str

    Private = define(Private) if define else Private
    shown, whole = {"name": "Al"}, {"name": "Al", "ssn": "1"}
    for value in (Private(**whole), whole):
        for hint, output, sent in [
            (Public, value, shown),
            (Public | str | None, value, shown),
            (list[Public] | list[str], [value], [shown]),
            (dict[str, tuple[Public, int]], {"a": (value, 1)}, {"a": [shown, 1]}),
            (Box[Public], Box(value), {"item": shown}),
            (Public | Private, value, whole),
            (list[Public] | list[Private], [value], [whole]),
        ]:
            assert relay(Any, returns=hint).send(output) == sent, (hint, output)


class Careless(pydantic.BaseModel):
    counts: list[Annotated[int, Meta(le=5)]]


@dataclass
class Salted:
    salt: InitVar[int]


@pytest.mark.parametrize(
    ("hint", "cause"),
    [
        (Annotated[str, Field(gt=1)], "value: gt=1 does not apply to str"),
        (Annotated[int | str, at.MaxLen(1)], "max_length=1 does not apply to int"),
        (Annotated[int, Field(pattern="a")], "does not apply to int"),
        (Annotated[int, Meta(pattern="a")], "does not apply to int"),
        (Annotated[int, type("Prime", (at.BaseMetadata,), {})()], "use Predicate"),
        (Annotated[int, Field(default=1)] | None, "belongs on the whole hint"),
        (list[Annotated[int, Field(alias="a")]], "belongs on the whole hint"),
        (Annotated[int, Field(validation_alias=AliasPath("a", 0))], "take the whole of 'a'"),
        (Annotated[Cat | Line, Field(discriminator="kind")], "needs a Literal field 'kind'"),
        (Annotated[Hen | Fox, Field(discriminator="sort")], "pydantic refuses"),
        (Annotated[int, pydantic.v1.Field(le=5)], "pydantic 1"),
        (Careless, r"pydantic would ignore msgspec.Meta\(le=5\)"),
        (Salted, "InitVar"),
        (Box[complex], "value: item: complex has no JSON form"),
        (Annotated[complex, "Described."], "complex has no JSON form"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(hint, cause):
    with pytest.raises(TypeError, match=cause):
        relay(hint)


def test_annotated_types_work_without_pydantic():
    source = """if True:
        import sys, typing, annotated_types, agent_reach
        assert "agent_reach.protocol.hints.compiler" not in sys.modules
        @agent_reach.AgentRuntime().skill
        def count(value: typing.Annotated[int, annotated_types.Le(5)] = 1): ...
        from agent_reach.protocol import hints
        print(hints.schema_of(count.__annotations__["value"]), "pydantic" in sys.modules)
    """
    printed = output_of([sys.executable, "-c", source])
    assert printed == "{'type': 'integer', 'maximum': 5} False\n"


def random_hint(rng, depth):
    """A hint, and a maker of values that are near it: some fit and some do not."""
    low = rng.randint(0, 2)
    if depth == 0:
        if rng.random() < 0.5:
            bounds = [Field(ge=low), at.Ge(low), Meta(ge=low), at.Le(low + 1), Field(multiple_of=2)]
            marks = rng.sample([*bounds, AfterValidator(int), "Described."], 2)
            return Annotated[int, *marks], lambda: rng.choice([0, 1, 2, 2, 2.0, 4, None])
        marks = [Field(min_length=low), at.MaxLen(2), Meta(pattern="^a"), Field(pattern="a$")]
        hint = Annotated[str, *rng.sample([*marks, BeforeValidator(lambda value: value)], 2)]
        return hint, lambda: rng.choice(["", "x", "aa", "aa", "aa", "aaa", []])

    (a, make_a), (b, make_b) = random_hint(rng, depth - 1), random_hint(rng, rng.randrange(depth))
    size = rng.choice([Field(max_length=low + 1), at.MinLen(low), Meta(max_length=2)])

    def make_record():
        return {key: make() for key, make in [("a", make_a), ("B", make_b)] if rng.random() < 0.85}

    aliased = [("a", a), ("b", b, Field(None, alias="B"))]
    return rng.choice(
        [
            (Annotated[list[a], size], lambda: [make_a() for _ in range(rng.randint(0, 3))]),
            (
                Annotated[dict[str, a], size],
                lambda: {k: make_a() for k in "xy"[: rng.randint(0, 2)]},
            ),
            (tuple[a, b], lambda: [make_a(), make_b()][: rng.choice([1, 2, 2, 2])]),
            (a | b | None, lambda: rng.choice([make_a, make_b])()),
            (Annotated[a, AfterValidator(lambda value: value)], make_a),
            (make_dataclass("Record", aliased), make_record),
            (msgspec.defstruct("Record", aliased), make_record),
            (TypedDict("Record", {"a": a, "B": NotRequired[b]}), make_record),
        ]
    )


def test_the_schema_admits_exactly_what_the_call_takes():
    rng, verdicts = random.Random(0), []
    for _ in range(120):
        hint, make = random_hint(rng, rng.randint(1, 3))
        skill = relay(hint)
        for payload in ({"value": make()} for _ in range(15)):
            verdicts.append(skill.admits(payload))
            assert verdicts[-1] == (skill.call(payload) is not REFUSED), (hint, payload)
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8
