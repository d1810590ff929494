"""What a task keeps of its talk with an external agent, which knows no hop tokens and no sessions.

The agent's question ends the attempt, and is the same wait as a suspended handler's. The next
attempt carries the answer. It is committed before it is sent, so a router that takes it over only
asks how it went, and the agent gets no answer twice.
"""

from msgspec.structs import replace

from agent_reach.protocol.hops import Failed
from agent_reach.protocol.operations import WaitRequest
from agent_reach.protocol.tasks import Error
from agent_reach_hosting.settings import Settings
from agent_reach_router.durable.store import retry_forever
from agent_reach_router.journal.script import Script
from agent_reach_router.operations import table as operations
from agent_reach_router.tasks import files
from agent_reach_router.tasks.execution import ActiveAttempt
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.stored_task import StoredTask
from agent_reach_router.tasks.waits import DurableWaits
from agent_reach_router.transports.channel import Asked, Conversation, Reply

_REMOTE = "remote task"

_UNANSWERED = Failed(Error("wait_timeout", "nobody answered the agent's question in time"))


def remember(named: Conversation, task: StoredTask, settings: Settings, now: float) -> None:
    """Its task is for a router that takes over, and its context for the session's later turns."""
    if (active := task.execution.attempt) is None:
        return
    if named.remote_id:
        task.put(
            task.operation("remote_task", _REMOTE, ref=named.remote_id, content=active.hop_token)
        )
    if named.context_id and task.execution.session:
        known = task.operation("remote_context", _context_key(task), state="completed")
        task.put(replace(known, scope=task.execution.session, result=named.context_id))


async def resume(
    store: TaskStore, task: StoredTask, active: ActiveAttempt
) -> Conversation | Failed:
    """It fails if the agent's question has timed out, or the files for it cannot be sent."""
    if (found := await retry_forever(lambda: store.journal.read(_recall(task, active)))) is None:
        return _UNANSWERED
    sent = found.reply.answer if found.reply else task.payload_of(active)
    enclosed = await files.enclosed(sent, store, task)
    return enclosed if isinstance(enclosed, Failed) else found._replace(files=enclosed)


def _recall(task: StoredTask, active: ActiveAttempt) -> Script[Conversation | None]:
    """Where the attempt goes on from. None if that is a question that has timed out."""
    if asked := task.execution.asked:
        wait = yield from operations.find(task.scope_of(task.execution.hop), asked.wait_key)
        if wait is None or wait.state != "completed":
            return None
        return Conversation(asked.remote_id, reply=Reply(asked, wait.result))
    sent, session = task.operations.get(_REMOTE), task.execution.session
    context = (yield from operations.find(session, _context_key(task))) if session else None
    remote_id = sent.ref if sent and sent.content == active.hop_token else None
    return Conversation(remote_id, context.result if context else None)


async def ask(asked: Asked, task: StoredTask, active: ActiveAttempt, waits: DurableWaits) -> Asked:
    """An attempt has one question, so a router that takes it over finds the same wait."""
    attempt, key = task.record.attempts[-1], f"question {task.attempt_started_at}"
    request = WaitRequest(active.hop_token, key, asked.question)
    wait = await waits.find_or_begin(task, task.level_of(attempt), key, request)
    who = {"agent_id": attempt.agent_id, "skill_id": attempt.skill_id}
    return replace(asked, **who, wait_key=key, wait_id=wait.ref)


def _context_key(task: StoredTask) -> str:
    return f"context {task.record.attempts[-1].agent_id}"
