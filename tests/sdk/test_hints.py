from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import Annotated, Any, Generic, NoReturn, NotRequired, TypedDict, TypeVar

import msgspec
import pydantic
import pytest

from agent_reach import AgentRuntime, Handoff, Hop, Reject, Task
from tests.sdk.fleet import echo, instances

T = TypeVar("T")


@dataclass
class AsDataclass:
    count: int


class AsTypedDict(TypedDict):
    count: int
    note: NotRequired[str]


class AsStruct(msgspec.Struct):
    count: int


class AsModel(pydantic.BaseModel):
    count: int


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Node(pydantic.BaseModel):
    children: list["Node"]


@dataclass
class Tree:
    children: list["Tree"] = field(default_factory=list)


@pytest.mark.parametrize("kind", [AsDataclass, AsTypedDict, AsStruct, AsModel])
def test_a_hinted_class_arrives_as_itself_and_is_enforced_both_ways(agent, run, kind):
    @agent.skill
    def relay(order: kind) -> kind:
        assert type(order) is (dict if kind is AsTypedDict else kind)
        return order

    @agent.skill
    def lie() -> kind:
        return {"count": "many"}

    assert run("relay", order={"count": 2}).output == {"count": 2}
    assert run("relay", order={"count": "2"}).reasons[0].pointer == "/order/count"
    error = run("lie").error
    assert (error.code, "count" in error.detail) == ("invalid_output", True)


def test_nested_generic_and_recursive_hints_take_what_fits_and_nothing_else(agent, run):
    nested = {"children": [{"children": []}]}
    for kind, good, bad in [
        (Page[AsModel], {"items": [{"count": 1}]}, {"items": [{}]}),
        (Node, nested, {"children": [1]}),
        (Tree, nested, {"children": [1]}),
        (list[AsModel | None], [None, {"count": 1}], [1]),
        (dict[str, object], {"a": [1]}, []),
        (dict[int, date], {"1": "2030-01-02"}, {"1": 2}),
        (Annotated[int, msgspec.Meta(gt=0)], 1, 0),
        (str | None, "null", 1),
    ]:

        @agent.skill
        def relay(value: kind) -> kind:
            return value

        assert run("relay", value=good).output == good, kind
        assert run("relay", value=bad).state == "unrouted", kind


def test_two_models_of_one_name_keep_their_own_fields(agent, run):
    def order_of(kind):
        line = pydantic.create_model("Line", value=(kind, ...))
        return pydantic.create_model("Order", line=(line, ...))

    old_order, new_order = order_of(int), order_of(str)

    @agent.skill
    def compare(old: old_order, new: new_order) -> list[Any]:
        return [old.line.value, new.line.value]

    result = run("compare", old={"line": {"value": 1}}, new={"line": {"value": "a"}})
    assert result.output == [1, "a"]


def test_a_function_names_and_describes_its_skill_and_stays_a_function(cluster, agent, run):
    @agent.skill
    def greet(name: str, hop: Hop, greeting: str = "Hello") -> str:
        """Greet someone.

        Args:
            name: Whom.
        """
        return f"{greeting}, {name}"

    [skill] = instances(cluster)[0]["skills"]
    assert (skill["skill_id"], skill["description"]) == ("greet", "Greet someone.")
    assert skill["input_schema"]["required"] == ["name"]
    assert list(skill["input_schema"]["properties"]) == ["name", "greeting"]
    assert run("greet", name="Ann", unasked=1).output == greet("Ann", None) == "Hello, Ann"


def test_a_partial_is_named_after_its_function(cluster, agent, run):
    def scale(factor: int, value: int) -> int:
        """Multiply."""
        return factor * value

    agent.skill(partial(scale, 3))

    assert run("scale", value=2).output == 6
    assert instances(cluster)[0]["skills"][0]["description"] == "Multiply."


def test_a_parameter_named_payload_or_an_explicit_schema_gives_the_payload_whole(
    agent, client, run
):
    @agent.skill
    def total(payload: list[int]) -> int:
        return sum(payload)

    @agent.skill(input_schema={"required": ["a"]}, output_schema={"maxItems": 2})
    def keys(anything, hop):
        return sorted(anything)

    assert client.submit_task(Task(tags=["total"], payload=[1, 2])).output == 3
    assert run("keys", a=1, b=2).output == ["a", "b"]
    assert run("keys", b=2).state == "unrouted"
    assert run("keys", a=1, b=2, c=3).error.code == "invalid_output"


def test_a_handoffs_type_is_its_skills_output(agent, run):
    agent.skill(echo)

    @agent.skill
    def count(value) -> Handoff[AsDataclass] | str:
        return Handoff(AsDataclass(value), tags=["echo"]) if value else "nothing"

    assert run("count", value=2).output == {"count": 2}
    assert run("count", value=0).output == "nothing"
    assert run("count", value="two").error.code == "invalid_output"


def test_a_skill_may_say_that_it_never_returns(agent, run):
    @agent.skill
    def refuse() -> NoReturn:
        raise Reject("not today")

    assert run("refuse").state == "needs_human"


def test_a_models_own_validator_fails_the_task_at_once(agent, run):
    class Even(pydantic.BaseModel):
        value: Annotated[int, pydantic.AfterValidator(lambda value: int("odd" * (value % 2) or 0))]

    @agent.skill
    def halve(payload: Even): ...

    result = run("halve", value=3)
    assert (result.error.code, len(result.attempts)) == ("invalid_payload", 1)


def test_a_hint_with_no_schema_is_refused_where_it_is_declared():
    def read(file: AgentRuntime): ...

    with pytest.raises(TypeError, match="file: AgentRuntime has no JSON form"):
        AgentRuntime().skill(read)


def test_a_models_output_schema_describes_it_as_it_is_dumped(agent, run):
    class Person(pydantic.BaseModel):
        name: str = pydantic.Field(serialization_alias="fullName")

    @agent.skill
    def relay(payload: Person) -> Person:
        return payload

    assert run("relay", name="Ann").output == {"fullName": "Ann"}


def test_explicit_schemas_excuse_hints_that_cannot_be_resolved(agent, run):
    @agent.skill(input_schema={}, output_schema={})
    def relay(order: "Missing", hop: "Hop") -> "Missing":  # noqa: F821
        return [order, hop.hop]

    assert run("relay", a=1).output == [{"a": 1}, 1]
