"""The ways in which files enter a tree. `files/store.py` has the rule that they share."""

from functools import partial
from typing import Any

from agent_reach.protocol.errors import AgentReachError, InvalidRequest, NotFound, Unavailable
from agent_reach.protocol.files import FILE_KEY, File, described, references_in
from agent_reach.protocol.hops import Done, Failed, HandedOff, Rejected
from agent_reach.protocol.operations import Turn
from agent_reach.protocol.tasks import Error
from agent_reach_hosting.settings import Identity
from agent_reach_router.durable.store import retry_forever
from agent_reach_router.files.store import reader_of
from agent_reach_router.journal import files as index
from agent_reach_router.journal.files import Holder, Reader
from agent_reach_router.journal.records import Precondition
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.stored_task import StoredTask
from agent_reach_router.transports.channel import Outcome


def holder_of(task: StoredTask) -> Holder:
    return Holder.tree(task.tree_id, task.record.identity_id)


def reader_in(task: StoredTask) -> Reader:
    return Reader(task.record.identity_id, task.tree_id)


def named_by(task: StoredTask) -> list[dict[str, Any]]:
    return references_in((task.record.request.payload, task.record.request.context))


async def admit_to_new(store: TaskStore, task: StoredTask, named: list[dict[str, Any]]) -> None:
    """The files of a root's request, which its first commit will hold."""
    settings, identity_id = store.config.current, task.record.identity_id
    identity = settings.identities.get(identity_id)
    reader = reader_of(identity) if identity else Reader(identity_id, None, not settings.agents)
    add = partial(index.add_to_new, holder_of(task), await store.files.check(named, reader))
    task.precondition = Precondition(add, [index.SUBJECT])


async def admit_from(sender: Identity, value: Any, store: TaskStore, task: StoredTask) -> None:
    """What a caller or an operator sends to a task: an answer, a signal or a resolution."""
    await store.files.admit(value, reader_of(sender), holder_of(task))


async def admit_from_hop(value: Any, store: TaskStore, task: StoredTask) -> None:
    await store.files.admit(value, reader_in(task), holder_of(task))


async def checked(outcome: Outcome, store: TaskStore, task: StoredTask) -> Outcome:
    """An answer that names a file from outside its tree is a failed attempt."""
    if isinstance(outcome, Done | HandedOff | Rejected) and references_in(outcome):
        try:
            await retry_forever(admit_from_hop, outcome, store, task)
        except (NotFound, InvalidRequest) as error:
            detail = f"the output names a file that its tree does not have: {error.detail}"
            return Failed(Error("invalid_output", detail), retryable=True)
    return outcome


async def admit_history(history: list[Turn], store: TaskStore, task: StoredTask) -> None:
    """A turn reads the files that its history shows, if the turns that show them could."""
    for turn in history if references_in(history) else ():
        file_ids = {each[FILE_KEY] for each in references_in(turn)}
        if file_ids and (earlier := await store.outline(turn.task_id)):
            await store.files.share(file_ids, reader_in(earlier), holder_of(task), is_borrowed=True)


async def enclosed(
    value: Any, store: TaskStore, task: StoredTask
) -> list[tuple[File, bytes]] | Failed:
    """For an external agent, which has no token to download with. They must fit in one message."""
    named = {each[FILE_KEY]: each for each in references_in(value)}
    found, room = [], (limit := store.config.current.limits.max_body_bytes)
    try:
        for file_id, reference in named.items():
            file = described(reference, await store.files.load(file_id, reader_in(task)))
            if (room := room - file.size) < 0:
                detail = f"an external agent gets files only up to limits.max_body_bytes ({limit})"
                return Failed(Error("file_too_large", detail))
            found.append((file, await store.files.blobs.read(file_id)))
    except AgentReachError as error:
        return Failed(Error(error.code, error.detail), retryable=isinstance(error, Unavailable))
    return found
