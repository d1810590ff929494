"""Putting a task's question to the user of an MCP client, with no state in the router.

Since 2026-07-28 the form is the call's result, and the client calls again with the reply. Before,
the form is a request on the call's stream, and the reply is a POST that may reach another router.
So the request's id names the task and the question, and whoever gets the reply acts on it. The
router with the stream learns of that from the timeline.
"""

import contextlib
import time
from typing import Any, NamedTuple

from mcp import types
from pydantic import ValidationError

from agent_reach.protocol.errors import Conflict, InvalidRequest, NotFound
from agent_reach.protocol.names import new_id
from agent_reach.protocol.tasks import Error, Hold
from agent_reach_hosting.exchange import Exchange
from agent_reach_router.api import timeline
from agent_reach_router.api.answers import question_of
from agent_reach_router.api.mcp.asgi import Response
from agent_reach_router.api.mcp.forms import Form, form_of
from agent_reach_router.api.submissions import Submissions
from agent_reach_router.api.tasks import visible_task
from agent_reach_router.tasks.stored_task import StoredTask

DISMISSED = Error("dismissed", "the user has closed the question without an answer")

_PATIENCE_SEC = 600  # for a reply to a request on a stream
_UNANSWERED = Error("dismissed", "the user has not answered yet")


class Elicitation(NamedTuple):
    question: Hold
    form: Form
    misfit: Error | None  # of the last answer

    @property
    def params(self) -> types.ElicitRequestFormParams:
        message = self.question.pending["question"]
        if self.misfit:
            message = f"{self.misfit.detail}\n{message}"
        return types.ElicitRequestFormParams(message=message, requested_schema=self.form.schema)


def takes_forms(capability: Any) -> bool:
    """An empty one is from before there were other modes."""
    return isinstance(capability, dict) and ("form" in capability or "url" not in capability)


async def act_on(
    reply: object, task: StoredTask, hold_id: str, tasks: Submissions, exchange: Exchange
) -> Error | None:
    """Says why the question is still open, if it is. To decline it is to cancel its task."""
    question = question_of(task.record)
    if not question or question.hold_id != hold_id:
        return None
    form = form_of(question.pending["schema"])
    if not form or not isinstance(reply, types.ElicitResult) or reply.action == "cancel":
        return DISMISSED
    try:
        if reply.action == "decline":
            await tasks.cancel(task.id, exchange, "the user declined to answer its question")
        else:
            await tasks.answer(task, hold_id, form.answer_in(reply.content or {}), exchange)
    except InvalidRequest as misfit:
        return Error(misfit.code, misfit.detail)
    except Conflict:
        pass  # it has just ended in another way
    return None


async def ask_on_stream(
    asking: Elicitation, task_id: str, response: Response, tasks: Submissions
) -> Error | None:
    """Waits until the question is over, or else says why it is still open."""
    store, hold_id, nonce = tasks.engine.store, asking.question.hold_id, new_id()
    request_id, seen = f"{task_id} {hold_id} {nonce}", await tasks.last_seq(task_id)
    params = asking.params.model_dump(by_alias=True, exclude_none=True, exclude={"mode"})
    await response.add_event({"id": request_id, "method": "elicitation/create", "params": params})
    give_up_at = time.monotonic() + _PATIENCE_SEC
    async with contextlib.aclosing(timeline.follow(store, task_id, seen)) as pages:
        async for events in pages:
            for event in events:
                match event.type, event.data:
                    case "log", {"elicitation": its_nonce, "code": str(code), "message": str(why)}:
                        if its_nonce == nonce:
                            return Error(code, why)
            question = question_of((await store.load(task_id)).record)
            if not question or question.hold_id != hold_id:
                return None
            if time.monotonic() >= give_up_at:
                break
    notice = {"method": "notifications/cancelled", "params": {"requestId": request_id}}
    await response.add_event(notice)
    return _UNANSWERED


async def take_reply(request_id: str, result: Any, tasks: Submissions, exchange: Exchange) -> None:
    """To a request of `ask_on_stream`. `result` is None if the client has replied with an error."""
    try:
        task_id, hold_id, nonce = request_id.split(" ")
        task = await visible_task(tasks.engine, exchange, task_id)
    except (ValueError, NotFound):
        return
    reply = None
    with contextlib.suppress(ValidationError):
        reply = types.ElicitResult.model_validate(result)
    if why := await act_on(reply, task, hold_id, tasks, exchange):
        data = {"level": "info", "message": why.detail, "code": why.code, "elicitation": nonce[:32]}
        await tasks.engine.store.add_notes(task.id, [task.note("log", data, time.time())])
