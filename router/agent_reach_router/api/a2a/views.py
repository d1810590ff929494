"""A task's record and timeline in A2A's terms."""

from collections.abc import Iterator

import msgspec
from a2a.types import (
    Artifact,
    Message,
    Part,
    Role,
    StreamResponse,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)
from msgspec.structs import replace

from agent_reach.protocol.names import moment, new_id
from agent_reach.protocol.tasks import Error, Event, State, TaskRecord
from agent_reach_router.api.a2a.messages import context_id_of
from agent_reach_router.api.a2a.values import part_of, parts_of
from agent_reach_router.api.answers import question_of
from agent_reach_router.api.json_rpc import as_text
from agent_reach_router.api.submissions import status_data, status_text

STATES: dict[State, TaskState] = {
    "queued": TaskState.TASK_STATE_SUBMITTED,
    "running": TaskState.TASK_STATE_WORKING,
    "waiting": TaskState.TASK_STATE_WORKING,  # it needs nothing that a message could bring
    "awaiting_input": TaskState.TASK_STATE_INPUT_REQUIRED,
    "awaiting_approval": TaskState.TASK_STATE_INPUT_REQUIRED,
    "needs_human": TaskState.TASK_STATE_INPUT_REQUIRED,
    "paused": TaskState.TASK_STATE_INPUT_REQUIRED,
    "succeeded": TaskState.TASK_STATE_COMPLETED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
    "denied": TaskState.TASK_STATE_REJECTED,
    "unrouted": TaskState.TASK_STATE_REJECTED,
    "failed": TaskState.TASK_STATE_FAILED,
    "timed_out": TaskState.TASK_STATE_FAILED,
}

_ARTIFACT_ID = "output"
_WORKING_EVENTS = {"attempt_started", "released", "progress", "step", "waiting", "woken"}


def task(
    record: TaskRecord, changed_at: float, *, with_output: bool = True, misfit: Error | None = None
) -> Task:
    has_output = with_output and record.state == "succeeded"
    return Task(
        id=record.task_id,
        context_id=context_id_of(record),
        status=_status(record, changed_at, misfit),
        artifacts=[_artifact(parts_of(record.output))] if has_output else [],
    )


class Updates:
    """One stream's updates.

    Streamed text is a draft of the one artifact. Each attempt starts it afresh and the output
    replaces it, so a client that adds the updates up has what `GetTask` gives.
    """

    def __init__(self, record: TaskRecord) -> None:
        self._record = record
        self._drafted_by: tuple[int | None, int | None] | None = None
        self._draft: list[str] = []  # within limits.max_note_bytes

    def as_submitted(self) -> StreamResponse:
        """The start of a stream that replays the task's timeline from its beginning."""
        submitted = replace(self._record, state="queued")
        return StreamResponse(task=task(submitted, submitted.created_at.timestamp()))

    def catch_up(self, events: list[Event]) -> None:
        """For a stream that starts after these."""
        for event in events:
            if event.type == "text":
                if not self._continues_draft(event):
                    self._draft.clear()
                self._draft.append(as_text(event.data))

    def as_it_stands(self, record: TaskRecord, changed_at: float) -> StreamResponse:
        """The start of a stream that has caught up, with the draft that later pieces add to."""
        shown = task(record, changed_at)
        if self._draft and not shown.artifacts:
            shown.artifacts.append(_artifact([Part(text="".join(self._draft))]))
        return StreamResponse(task=shown)

    def as_answered(self, now: float) -> StreamResponse:
        """The same, for a stream that replays what has followed an answer."""
        return self.as_it_stands(replace(self._record, state="running"), now)

    def of_event(self, event: Event) -> Iterator[StreamResponse]:
        if event.type == "text":
            piece = Part(text=as_text(event.data))
            yield self._artifact([piece], append=self._continues_draft(event))
        elif event.type in _WORKING_EVENTS:
            status = TaskStatus(state=TaskState.TASK_STATE_WORKING)
            status.timestamp.FromDatetime(event.at)
            if event.type in ("progress", "step"):
                status.message.CopyFrom(_message(self._record, event.seq, part_of(event.data)))
            elif event.type == "waiting":
                if event.data["reason"] == "earlier_turn":
                    status.state = TaskState.TASK_STATE_SUBMITTED
                parts = Part(text=event.data["detail"]), part_of({"waiting_for": event.data})
                status.message.CopyFrom(_message(self._record, event.seq, *parts))
            yield self._status(status)

    def at_rest(
        self, record: TaskRecord, changed_at: float, misfit: Error | None = None
    ) -> Iterator[StreamResponse]:
        if record.state == "succeeded":
            yield self._artifact(parts_of(record.output), last_chunk=True)
        yield self._status(_status(record, changed_at, misfit))

    def _continues_draft(self, event: Event) -> bool:
        before, self._drafted_by = self._drafted_by, (event.hop, event.attempt)
        return before == self._drafted_by

    def _status(self, status: TaskStatus) -> StreamResponse:
        update = TaskStatusUpdateEvent(
            task_id=self._record.task_id, context_id=context_id_of(self._record), status=status
        )
        return StreamResponse(status_update=update)

    def _artifact(
        self, parts: list[Part], *, append: bool = False, last_chunk: bool = False
    ) -> StreamResponse:
        update = TaskArtifactUpdateEvent(
            task_id=self._record.task_id,
            context_id=context_id_of(self._record),
            artifact=_artifact(parts),
            append=append,
            last_chunk=last_chunk,
        )
        return StreamResponse(artifact_update=update)


def _status(record: TaskRecord, changed_at: float, misfit: Error | None) -> TaskStatus:
    status = TaskStatus(state=STATES.get(record.state, TaskState.TASK_STATE_WORKING))
    status.timestamp.FromDatetime(moment(changed_at))
    if record.state not in ("queued", "running", "succeeded"):
        question = question_of(record)
        words = question.pending["question"] if question else status_text(record)
        name = record.hold.hold_id if record.hold else record.state
        if misfit:
            words, name = f"{misfit.detail}\n{words}", new_id()
        elif record.state == "waiting":
            name = f"waiting:{changed_at}"
        data = part_of(msgspec.to_builtins(status_data(record, misfit)))
        status.message.CopyFrom(_message(record, name, Part(text=words), data))
    return status


def _message(record: TaskRecord, name: object, *parts: Part) -> Message:
    return Message(
        message_id=f"{record.task_id}:{name}",
        task_id=record.task_id,
        context_id=context_id_of(record),
        role=Role.ROLE_AGENT,
        parts=parts,
    )


def _artifact(parts: list[Part]) -> Artifact:
    return Artifact(artifact_id=_ARTIFACT_ID, name=_ARTIFACT_ID, parts=parts)
