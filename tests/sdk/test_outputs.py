"""`record.output_as` and `agent.manifest`."""

import json
from dataclasses import dataclass
from datetime import date
from typing import Generic, TypedDict, TypeVar

import msgspec
import pydantic
import pytest

from agent_reach import AgentRuntime, Fail, Task, TaskError
from tests.cli.conftest import run

T = TypeVar("T")
DAY = date(2030, 1, 2)


@dataclass
class Box(Generic[T]):
    item: T


class Struct(msgspec.Struct):
    item: date


class Model(pydantic.BaseModel):
    day: date = pydantic.Field(alias="item")


class Typed(TypedDict):
    item: date


@pytest.fixture
def echo(cluster, client):
    cluster.agent("echo").skill("echo")(lambda payload: payload)
    return lambda payload: client.submit_task(Task(skill_id="echo", payload=payload))


def test_an_output_comes_as_the_type_that_is_asked_for(echo):
    record = echo({"item": "2030-01-02"})

    assert record.output_as(Box[date]) == Box(DAY)
    assert record.output_as(Struct) == Struct(DAY)
    assert record.output_as(Model | None) == Model(item=DAY)
    assert record.output_as(Typed) == record.output_as(dict[str, date]) == {"item": DAY}
    assert record.output_as(Struct | Model) == Struct(DAY)
    assert record.output_as(Model | Struct) == Model(item=DAY)


@pytest.mark.parametrize("kind", [Box[date], Struct, Model, Typed])
def test_an_output_that_does_not_fit_names_the_field(echo, kind):
    record = echo({"item": "soon"})

    with pytest.raises(TaskError, match=r"does not fit.*item") as raised:
        record.output_as(kind)

    assert (raised.value.code, raised.value.record) == ("type_mismatch", record)


def test_only_a_task_that_has_succeeded_has_an_output(cluster, client):
    def fails():
        raise Fail("no tea is left", code="sold_out")

    agent = cluster.agent("shop")
    agent.skill(fails)
    agent.skill("held", approval_required=True)(fails)

    for skill_id, code, words in [
        ("fails", "sold_out", "ended as failed: no tea is left"),
        ("held", "awaiting_approval", "is still awaiting_approval: the skill held asks"),
        ("absent", "unrouted", "ended as unrouted: no agent fits"),
    ]:
        record = client.submit_task(Task(skill_id=skill_id))
        with pytest.raises(TaskError, match=words) as raised:
            record.output_as(None)
        assert (raised.value.code, raised.value.record) == (code, record)


def test_a_manifest_can_be_checked_before_its_agent_has_started(cluster, echo):
    def stricter(item: int) -> dict[str, int]:
        return {"item": item}

    agent = AgentRuntime("echo", version="2")
    agent.skill("echo")(stricter)
    manifest = json.dumps(agent.manifest())

    echo({"item": 1})
    run("check", "--manifest", "-", stdin=manifest, env=cluster.env)
    echo({"item": "one"})
    assert (
        "/item" in run("check", "--manifest", "-", stdin=manifest, env=cluster.env, code=1).stdout
    )


async def test_a_manifest_is_what_is_registered_without_the_secret(cluster, http):
    agent = cluster.agent("shown", version="2")
    agent.skill("echo")(lambda payload: payload)

    shown = agent.manifest()

    assert (shown["version"], shown["skills"][0]["skill_id"]) == ("2", "echo")
    assert agent._runtime.auth_token not in json.dumps(shown)
    async with http.post(f"{cluster.registry_url}/v1/agents", json=shown) as reply:
        assert reply.ok
