"""A message to a task that exists. It answers a question, once, and decides no other hold."""

from typing import Any, NamedTuple

from a2a.types import SendMessageRequest
from a2a.utils.errors import InvalidParamsError, UnsupportedOperationError
from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.errors import Conflict, InvalidRequest
from agent_reach.protocol.tasks import Error, TaskRecord
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.schemas import Schema
from agent_reach_router.api.a2a import files, messages
from agent_reach_router.api.answers import question_of
from agent_reach_router.api.submissions import Submissions
from agent_reach_router.api.tasks import visible_task
from agent_reach_router.operations import receipts
from agent_reach_router.operations import table as operations
from agent_reach_router.operations.operation import Operation
from agent_reach_router.operations.side_effects import Level
from agent_reach_router.tasks import decisions


class Replied(NamedTuple):
    record: TaskRecord
    has_moved_on: bool = False  # from the hold that it had when the message came
    misfit: Error | None = None  # why the question is still open


async def deliver(
    request: SendMessageRequest, params: dict[str, Any], tasks: Submissions, exchange: Exchange
) -> Replied:
    message, store = request.message, tasks.engine.store
    task = await visible_task(tasks.engine, exchange, message.task_id)
    if message.context_id not in ("", messages.context_id_of(task.record)):
        raise InvalidParamsError("the contextId is not that of the task")
    key = messages.key_of(message, exchange.identity.id)
    if task.id.endswith(key):
        raise _reused("has started this task", task.id)
    reply, scope = messages.reply_of(message, params), receipts.scope_of(task.id)
    attached = await files.take(message, exchange.identity, store.files)
    content = codec.digest([reply, attached] if attached else reply)

    async def earlier() -> Operation | None:
        return await store.journal.read(operations.find(scope, key))

    async def join(taken: Operation) -> Replied:
        if taken.content != content:
            raise _reused("has answered a question with other content", task.id)
        # The task may have yet to learn that its question is over.
        return Replied(
            (await tasks.engine.change(await store.load(task.id), decisions.touch)).record
        )

    # Read after the task, so that a twin of this message cannot have moved that on unseen.
    if (known := await earlier()) and known.state == "completed":
        return await join(known)
    hold_id = known.ref if known else messages.hold_id_of(request) or _open_question(task.record)
    receipt = task.operation("receipt", key, Level(scope, 0), ref=hold_id, content=content)
    shown = task.record.hold
    if attached:
        asked = [Schema(it.pending["schema"]) for it in filter(None, [question_of(task.record)])]
        given = ({"text": reply} if reply else {}) if isinstance(reply, str) else reply
        reply = files.placed(attached, given, asked)
    try:
        record = await tasks.answer(
            task, hold_id, reply, exchange, replace(receipt, state="completed")
        )
    except InvalidRequest as misfit:
        refused = receipts.add_refused(replace(receipt, state="failed"))
        await store.journal.transact(refused, task.subjects)
        return Replied(task.record, misfit=Error(misfit.code, misfit.detail))
    except Conflict as conflict:
        if (known := await earlier()) and known.state == "completed":
            return await join(known)
        detail = f"the message answers no open question: {conflict.detail}"
        raise UnsupportedOperationError(detail, {"code": conflict.code}) from None
    return Replied(record, has_moved_on=record.hold != shown)


def _open_question(record: TaskRecord) -> str:
    if question := question_of(record):
        return question.hold_id
    why = ": an operator decides this hold, and subscribing waits for that" if record.hold else ""
    raise UnsupportedOperationError(
        f"the task is {record.state}, and has no question for a message to answer{why}. "
        "For a new task, leave out the taskId"
    )


def _reused(how: str, task_id: str) -> InvalidParamsError:
    return InvalidParamsError(
        f"this messageId {how}. Give a new message a new messageId",
        {"code": "message_id_reused", "task_id": task_id},
    )
