"""A user's program, for type checkers. Each ignored line is a mistake that both must find."""

from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, assert_type

from msgspec import Meta

from agent_reach import (
    AgentRuntime,
    AsyncClient,
    CallRecord,
    Client,
    Event,
    File,
    Handoff,
    Hop,
    Task,
    TaskError,
    TaskRecord,
    current_hop,
)
from agent_reach.testing import Cluster, FakeHop, Reply

agent = AgentRuntime("sales", version="2")


@dataclass
class Profile:
    seats: int


def research(company: str, depth: int = 1) -> Profile:
    return Profile(len(company) * depth)


async def look_up(company: str) -> Profile:
    return research(company)


@agent.skill
def plain(company: str, hop: Hop) -> Profile:
    assert_type(hop.step("a", research, company, depth=2), Profile)
    assert_type(hop.step("b", look_up, company), Profile)
    assert_type(hop.step("c", lambda: {"seats": 1}, returns=Profile), Profile)
    assert_type(hop.step("d", lambda: [1], returns=set[int] | None), set[int] | None)
    assert_type(hop.ask("Why?"), str)
    assert_type(hop.ask("Plan?", returns=Literal["a", "b"]), Literal["a", "b"])
    assert_type(hop.ask("Seats?", returns=Annotated[int, Meta(gt=0)]), int)
    assert_type(hop.receive("any"), Any)
    assert_type(hop.receive("some", returns=list[Profile], timeout_sec=1), list[Profile])
    assert_type(hop.delegate(Task(tags=["x"])).output_as(Profile), Profile)
    assert_type(hop.reach("shop", "buy", {"n": 1}), CallRecord)
    assert_type(hop.download(hop.upload(b"")), bytes)
    assert_type(current_hop(), Hop)
    hop.step("e", research, 1)  # type: ignore
    hop.ask("Seats?", returns=int).upper()  # type: ignore
    return Profile(1)


@agent.skill(tags=["async"], at_most_once=True)
async def awaiting(company: str, hop: Hop) -> Handoff[Profile]:
    assert_type(await hop.astep("a", research, company), Profile)
    assert_type(await hop.astep("b", look_up, company), Profile)
    assert_type(await hop.astep("c", look_up, company, returns=dict[str, int]), dict[str, int])
    assert_type(await hop.aask("Why?"), str)
    assert_type(await hop.aask("Sure?", returns=bool), bool)
    assert_type(await hop.areceive("some", returns=Profile | None), Profile | None)
    assert_type(await hop.adelegate(Task(tags=["x"])), TaskRecord)
    assert_type(await hop.adownload(await hop.aupload(b""), "here"), Path)
    return Handoff(Profile(1), tags=["next"])


def call(client: Client) -> None:
    record = assert_type(client.submit_task(Task(skill_id="plain")), TaskRecord)
    assert_type(client.submit_task(Task(), callback=print), Future[TaskRecord])
    assert_type(client.wait(record.task_id, timeout=1), TaskRecord)
    assert_type(client.list_tasks(state="failed"), list[TaskRecord])
    assert_type(next(client.stream(record.task_id)), Event)
    assert_type(client.reach("shop", "buy"), CallRecord)
    assert_type(client.upload(b""), File)
    assert_type(agent.manifest(), dict[str, Any])
    try:
        assert_type(record.output_as(dict[str, Profile]), dict[str, Profile])
    except TaskError as error:
        assert_type(error.record, TaskRecord)
    client.wait(1)  # type: ignore


async def acall(client: AsyncClient) -> None:
    assert_type((await client.submit_task(Task())).output_as(int | str), int | str)


async def try_out() -> None:
    hop = FakeHop(answers={"Why?": "So"}, calls={"shop:buy": Reply(status=404)}, session_id="s")
    assert_type(plain("Acme", hop), Profile)
    assert_type(await awaiting("Acme", hop), Handoff[Profile])
    assert_type(hop.run(plain, {"company": "Acme"}), Profile)
    assert_type(hop.next_attempt().run(awaiting), Handoff[Profile])
    assert_type(await hop.arun(plain), Profile)
    assert_type(await hop.arun(awaiting), Handoff[Profile])
    assert_type(hop.calls, list[CallRecord])
    assert_type(hop.questions, list[str])
    with Cluster() as cluster:
        assert_type(cluster.client(), Client)
    plain(1, hop)  # type: ignore
    FakeHop(sesion_id="s")  # type: ignore
