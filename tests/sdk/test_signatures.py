"""Parameters of every kind, on callables of every kind. The hints here are all text."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from threading import Lock, Thread
from typing import TYPE_CHECKING, Annotated, NotRequired, TypedDict, Unpack

import pytest
from pydantic import AfterValidator, Field, validate_call

from agent_reach import AgentRuntime
from agent_reach.agent.docstrings import parameter_descriptions, summary
from tests.sdk.signatures import REFUSED, Skill

if TYPE_CHECKING:
    from sqlite3 import Connection

    import agent_reach
    from agent_reach import Handoff, Hop
    from agent_reach import Hop as AgentHop


@dataclass
class Order:
    cents: Annotated[int, Field(le=5000, serialization_alias="amount")]


class Style(TypedDict):
    colour: str
    size: NotRequired[Annotated[int, Field(le=5)]]


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def test_a_signature_holds_from_the_caller_to_the_output(agent, run):
    @agent.skill
    def refund(
        cents: Annotated[int, Field(le=5000)],
        hop: Hop,
        language: str = Field(default="en"),
        note: str | None = None,
        **more,
    ):
        return [cents, language, more, hop.attempt]

    @agent.skill
    def order(cents: int) -> Order:
        return Order(cents)

    assert run("refund", cents=1, urgent=True).output == [1, "en", {"urgent": True}, 1]
    assert run("refund", cents=9_000_000).reasons[0].pointer == "/cents"
    assert run("refund", cents=1, note=7).reasons[0].detail == "/note: expected text or null"
    assert run("order", cents=1).output == {"amount": 1}
    assert run("order", cents=5001).error.code == "invalid_output"


def test_a_handoffs_output_is_written_as_its_hint_says(agent, run):
    from agent_reach import Handoff

    agent.skill("next")(lambda payload: payload)

    @agent.skill
    def order() -> Handoff[Order]:
        return Handoff(Order(1), skill_id="next")

    assert run("order").output == {"amount": 1}


def test_hop_may_be_imported_for_type_checkers_alone():
    def handler(a: Hop, b: Hop | None, c: agent_reach.Hop, hop: AgentHop, n: int) -> Handoff[str]:
        return [each.task_id for each in (a, b, c, hop)]

    skill = Skill(handler)
    assert (list(skill.fields), skill.output_schema["type"]) == (["n"], "string")
    assert skill.call({"n": 1}) == ["t"] * 4


def test_the_other_fields_fill_kwargs_as_their_hint_says():
    def count(hop, first: int = Field(alias="1st"), **more: Annotated[int, Field(le=5)]):
        return first, more

    skill = Skill(count)
    assert skill.schema["additionalProperties"] == {"type": "integer", "maximum": 5}
    assert skill.call({"1st": 9, "a b": 5.0, "more": 1}) == (9, {"a b": 5, "more": 1})
    assert skill.call({"1st": 9, "a": 6}) is REFUSED
    assert skill.call({"1st": 9, "hop": 1, "first": 2}) == (9, {})


def test_kwargs_may_unpack_a_typed_dict():
    def draw(shape: str, **style: Unpack[Style]):
        return style

    skill = Skill(draw)
    assert skill.schema["required"] == ["shape", "colour"]
    assert skill.fields["size"] == {"type": "integer", "maximum": 5}
    assert skill.call({"shape": "", "colour": "red", "other": 1}) == {"colour": "red"}


def test_a_factory_may_use_the_earlier_arguments():
    if not hasattr(Field(), "default_factory_takes_validated_data"):
        pytest.skip("this pydantic has no such factories")
    skill = Skill(lambda a, b=Field(default_factory=lambda given: given["a"] + 1): b)  # noqa: B008
    assert skill.call({"a": 1}) == 2


def scale(factor: int, value: Annotated[int, Field(le=5)] = 1, **more):
    """Multiply.

    :param value: What to multiply.
    """
    return factor * value, more


class Scaler:
    def __call__(self, value: Annotated[int, Field(le=5)] = 1, **more):
        """:param value: What to multiply."""
        return 3 * value, more

    @logged
    def method(self, value: Annotated[int, Field(le=5)] = 1, **more):
        """:param value: What to multiply."""
        return 3 * value, more


@pytest.mark.parametrize(
    ("function", "taken"),
    [
        (functools.partial(scale, 3), "factor"),
        (functools.partial(logged(scale), 3), "factor"),
        (logged(functools.partial(scale, 3)), "factor"),
        (functools.partial(functools.cache(scale), 3), "factor"),
        (Scaler(), "self"),
        (Scaler().method, "self"),
        (functools.partial(Scaler()), "self"),
    ],
)
def test_any_callable_has_the_signature_of_the_function_behind_it(function, taken):
    skill = Skill(function)
    value = {"type": "integer", "maximum": 5, "default": 1, "description": "What to multiply."}
    assert skill.fields == {"value": value}
    assert skill.call({"value": 2, taken: 0, "other": 1}) == (6, {"other": 1})


def test_what_a_partial_binds_is_not_published():
    def search(query: str, key: str, worker: Thread, database: Connection):
        return key, worker, database

    skill = Skill(functools.partial(search, key="secret", worker=1, database=2))
    assert skill.fields == {"query": {"type": "string"}, "key": {"type": "string"}}
    assert skill.call({"query": "", "worker": 0, "database": 0}) == ("secret", 1, 2)


def test_a_partial_replaces_the_default_of_a_field_and_keeps_its_constraints():
    def search(limit: int = Field(1, le=5)):
        return limit

    skill = Skill(functools.partial(search, limit=2))
    assert skill.fields == {"limit": {"type": "integer", "maximum": 5}}
    assert (skill.call({}), skill.call({"limit": 6})) == (2, REFUSED)


def test_a_decorator_that_hides_the_signature_passes_every_field_on():
    assert Skill(lambda *args, **kwargs: (args, kwargs)).call({"args": 1}) == ((), {"args": 1})


def test_an_explicit_schema_is_published_as_it_is_and_the_hints_still_apply():
    def pay(order: Order, database: Connection, fee: int = Field(3), worker: Thread = None):  # noqa: RUF013
        return order, database, fee, worker

    skill = Skill(pay, input_schema={"type": "object"})
    assert skill.schema == {"type": "object"}
    assert skill.call({"order": {"cents": "1"}, "database": 2}) == (Order(1), 2, 3, None)
    assert skill.call({"order": {"cents": 5001}, "database": 2}) is REFUSED


def test_beside_kwargs_a_lone_parameter_is_a_field_if_the_explicit_schema_names_it():
    def pair(name, **more):
        return name, more

    payload = {"name": "Ann", "age": 3}
    assert Skill(pair, {"properties": {"name": {}}}).call(payload) == ("Ann", {"age": 3})
    assert Skill(pair, {}).call(payload) == (payload, {})


def test_a_whole_payload_is_constrained_like_any_parameter():
    def first(payload: list[int] = Field(min_length=1)):  # noqa: B008
        return payload[0]

    assert Skill(first).schema == {"type": "array", "items": {"type": "integer"}, "minItems": 1}
    assert Skill(first).call([]) is REFUSED


def words(text: str):
    yield from text.split()


async def tokens():
    yield ""


def lazy() -> Iterator[str]: ...
def positional(value, /): ...
def total(*numbers: int): ...
def query(database: Connection): ...
def connect() -> Connection: ...
def twice(a: int, b: int = Field(alias="a")): ...
def renamed(payload: int = Field(alias="a")): ...
def locked(state: dict = {"lock": Lock()}): ...  # noqa: B006, B008
def aliased(origin: Annotated[str, Field(alias="from")]): ...
def doubled(value: list[Annotated[int, AfterValidator(lambda value: value * 2)]]): ...


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (words, "words cannot be a skill: it is a generator; send the pieces with hop.stream"),
        (tokens, "hop.stream"),
        (lazy, "hop.stream"),
        (logged(tokens), "hop.stream"),
        (functools.partial(words, "a b"), "hop.stream"),
        (type("Words", (), {"__call__": words})(), "hop.stream"),
        (positional, "value can only be given by position"),
        (total, r"\*numbers would always be empty; take `numbers: list"),
        (query, "database: name 'Connection' is not defined; .* or give input_schema="),
        (connect, "return: name 'Connection' is not defined; .* or give output_schema="),
        (twice, "two fields are named 'a'"),
        (renamed, "payload gets the whole payload, so it has no alias"),
        (locked, "state: its default cannot be copied for each call"),
        (validate_call(aliased), "origin has an alias or a validator, .* remove the decorator"),
        (logged(validate_call(doubled)), "value has an alias or a validator"),
    ],
)
def test_a_signature_that_cannot_work_is_refused_where_it_is_declared(function, cause):
    with pytest.raises(TypeError, match=cause):
        AgentRuntime().skill(function)


def test_only_a_decorator_that_collects_it_excuses_a_generator():
    collected = functools.wraps(words)(lambda text: list(words(text)))
    assert Skill(collected, output_schema={}).call({"text": "a b"}) == ["a", "b"]
    with pytest.raises(TypeError, match=r"hop\.stream"):
        Skill(words, {}, {})


GOOGLE = """Search.

    Args:
        query (dict(str, int), optional): What to find,
            such as: a name.

        limit: How many.
        **more: The rest.

    Returns:
        limit: Not a parameter.
    """
NUMPY = """Search.

    Parameters
    ----------
    query : str, optional
        What to find,
        such as: a name.
    limit
        How many.

    Other Parameters
    ----------------
    **more : dict
        The rest.

    Returns
    -------
    limit : int
        Not a parameter.
    """
SPHINX = r"""Search.

    :param dict[str, int] query: What to find,
        such as: a name.
    :param limit: How many.
    :type limit: int
    :keyword \*\*more: The rest.
    :returns: Not a parameter.
    """


@pytest.mark.parametrize("docstring", [GOOGLE, NUMPY, SPHINX], ids=["google", "numpy", "sphinx"])
def test_a_docstring_describes_the_parameters(docstring):
    assert parameter_descriptions(inspect.cleandoc(docstring)) == {
        "query": "What to find, such as: a name.",
        "limit": "How many.",
        "more": "The rest.",
    }


@pytest.mark.parametrize(
    ("docstring", "expected"),
    [
        *((each, "Search.") for each in (GOOGLE, NUMPY, SPHINX)),
        (GOOGLE + "Raises:\n        OSError: If so.\n\n    Slow.", "Search.\n\nSlow."),
        (NUMPY + "\n    Notes\n    -----\n    Slow.", "Search.\n\nNotes\n-----\nSlow."),
        (SPHINX + ":raises OSError: If so.\n\n    Slow.", "Search.\n\nSlow."),
        ("Args:\n    query: What.", ""),
        ("Search.\n\nReturns: A list.", "Search."),
        ("Returns a parcel.\n\nExample:\n    a", "Returns a parcel.\n\nExample:\n    a"),
        ("Returns: take back a parcel.", "Returns: take back a parcel."),
    ],
)
def test_the_description_is_the_docstring_without_its_reference(docstring, expected):
    assert summary(inspect.cleandoc(docstring)) == expected


def test_an_aliased_parameter_is_refused_under_its_python_name():
    skill = Skill(lambda origin=Field("LHR", alias="from"): origin)  # noqa: B008
    assert (skill.call({}), skill.call({"from": "BER"})) == ("LHR", "BER")
    assert (skill.call({"origin": "BER"}), skill.fault) == (REFUSED, "Send `origin` as `from`")


def test_validate_call_may_repeat_a_constraint():
    @validate_call
    def count(value: Annotated[int, Field(le=5)]):
        return value

    assert (Skill(count).call({"value": 5}), Skill(count).call({"value": 6})) == (5, REFUSED)


def test_what_a_partial_binds_is_shared_between_calls():
    seen = []
    assert Skill(functools.partial(lambda seen: seen, seen=seen)).call({}) is seen


def test_a_description_in_the_hint_wins_over_the_docstring():
    def search(query: str, limit: int = Field(description="At most."), **more: int): ...

    search.__doc__ = GOOGLE
    skill = Skill(search)
    assert skill.fields["query"]["description"] == "What to find, such as: a name."
    assert skill.fields["limit"]["description"] == "At most."
    assert skill.schema["additionalProperties"]["description"] == "The rest."
