"""An adopted agent's own questions, and its contexts."""

import asyncio
import contextlib

import pytest
from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.tasks import TaskUpdater
from starlette.responses import JSONResponse, Response

from agent_reach import AsyncClient, Task
from agent_reach_router.transports import a2a as transport
from benchmarks.processes import Deployment
from tests.router.external.servers import Planner, a2a_app, card_of, until


class Interviewer(Planner):
    """It makes a draft, and asks in the same words until it hears "done"."""

    async def execute(self, context, event_queue):
        self.messages.append(context.message)
        text = context.get_user_input()
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
            await task.add_artifact([new_text_part("draft")])
        elif text == "slowly":
            await task.start_work()
            await self.go_on.wait()
        if text not in ("done", "slowly"):
            return await task.requires_input(task.new_agent_message([new_text_part("And?")]))
        await task.add_artifact([new_text_part(text)])
        return await task.complete()

    @property
    def heard(self):
        return [
            each.parts[0].text or dict(each.parts[0].data.struct_value) for each in self.messages
        ]


@pytest.fixture
def start(new_site):
    async def start(agent_id="interviewer", **options):
        agent = Interviewer()
        agent.site = site = new_site()
        agent.entry = {"agent_id": agent_id, "a2a": site.url}
        await site.start(a2a_app(agent, card_of(site.url, **options)))
        return agent

    return start


async def answered(fleet, held, answer):
    """The task when it next comes to rest."""
    await fleet.client.answer(held.task_id, held.hold.hold_id, answer)

    async def at_rest():
        record = await fleet.client.get_task(held.task_id)
        return (record.hold or record.finished_at) and record

    return await until(at_rest)


@pytest.mark.parametrize("options", [{}, {"version": "0.3.0"}, {"streaming": False}], ids=str)
async def test_each_answer_goes_to_the_task_that_asked(fleet, start, options):
    agents = [await start(name, **options) for name in ("one", "other")]
    await fleet.add_router(*(each.entry for each in agents))

    first = await fleet.run("plan", "hello")
    second = await answered(fleet, first, {"city": "Oslo"})
    result = await answered(fleet, second, "done")

    for held in (first, second):
        assert (held.state, held.hold.pending["question"]) == ("awaiting_input", "And?")
    assert result.output == {"text": "draft\ndone"}
    assert [each.status for each in result.attempts] == ["suspended", "suspended", "done"]
    [agent] = (each for each in agents if each.messages)
    assert agent.heard == ["hello", {"city": "Oslo"}, "done"]
    assert len({(each.task_id, each.context_id) for each in agent.messages}) == 1


async def test_a_question_and_its_answer_outlive_their_routers(start):
    agent = await start()
    site = Deployment({"external_agents": [agent.entry], "router": {"lease_sec": 1}}, routers=2)
    with contextlib.ExitStack() as exits:
        await asyncio.to_thread(exits.enter_context, site)
        one, other = site.routers
        client = AsyncClient(site.router_urls)
        await until(site.instances)
        held = await client.submit_task(Task(skill_id="plan", payload="hello"))
        one.kill()
        assert [method for method, *_ in agent.site.requests].count("POST") == 1  # nobody polls

        await client.answer(held.task_id, held.hold.hold_id, "slowly")
        await until(lambda: len(agent.messages) == 2)
        other.kill()
        await asyncio.to_thread(one.start)
        agent.go_on.set()

        assert (await client.wait(held.task_id)).output == {"text": "draft\nslowly"}
    assert agent.heard == ["hello", "slowly"]


@pytest.mark.parametrize(
    ("status", "state", "heard"),
    [(503, "succeeded", ["hello", "done"]), (502, "needs_human", ["hello"])],
)
async def test_an_answer_is_sent_again_only_if_it_cannot_have_arrived(
    fleet, start, monkeypatch, status, state, heard
):
    monkeypatch.setattr(transport, "_UNREACHABLE_SEC", 0.5)
    agent = await start()
    await fleet.add_router(agent.entry)
    held = await fleet.run("plan", "hello")
    replies = [Response(status_code=status)]
    agent.site.intercept = lambda _, __, headers: is_send(headers) and replies and replies.pop()

    assert ((await answered(fleet, held, "done")).state, agent.heard) == (state, heard)


def is_send(headers):
    return "text/event-stream" in headers.get("accept", "")


def refuse_once(agent):
    error = {"code": -32602, "message": "not that"}
    replies = [JSONResponse({"jsonrpc": "2.0", "id": 1, "error": error})]
    agent.site.intercept = lambda _, __, headers: is_send(headers) and replies and replies.pop()


async def test_an_answer_that_the_agent_refuses_is_asked_for_again(fleet, start):
    agent = await start()
    await fleet.add_router(agent.entry)
    held = await fleet.run("plan", "hello")
    refuse_once(agent)

    again = await answered(fleet, held, "whatever")

    assert again.hold.pending["question"] == "And?\nThe agent refused the last answer: not that"
    assert (await answered(fleet, again, "done")).state == "succeeded"


@pytest.mark.parametrize("code", ["cancelled", "wait_timeout"])
async def test_a_question_that_will_get_no_answer_is_cancelled_at_the_agent(fleet, start, code):
    agent = await start()
    timeout_sec = 0.3 if code == "wait_timeout" else 600
    await fleet.add_router(agent.entry, router={"wait_timeout_sec": timeout_sec})
    held = await fleet.run("plan", "hello")

    if code == "cancelled":
        await fleet.client.cancel(held.task_id)

    assert await until(lambda: agent.cancelled) == [agent.messages[0].task_id]
    assert ((await fleet.client.wait(held.task_id)).error.code, agent.heard) == (code, ["hello"])


async def test_a_session_keeps_the_context_that_the_agent_gave_it(fleet, start):
    agent = await start()
    await fleet.add_router(agent.entry)

    async def context_of(**fields):
        assert (await fleet.run("plan", "done", **fields)).state == "succeeded"
        return agent.messages[-1].context_id

    first = await context_of(session_id="s")
    others = [{}, {"session_id": "t"}, {"session_id": "s", "on_behalf_of": "kim"}]
    assert first not in [await context_of(**each) for each in others]
    assert await context_of(session_id="s") == first

    refuse_once(agent)  # as when it has let the context expire
    assert first != await context_of(session_id="s") == await context_of(session_id="s")
