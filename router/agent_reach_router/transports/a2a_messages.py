"""From a hop to an A2A message, and from the agent's events back to notes and an outcome."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, starmap
from typing import Any

from a2a import types as a2a
from a2a.helpers import get_data_parts, get_text_parts, new_data_part, new_text_part
from a2a.types import TaskState

from agent_reach.protocol import codec
from agent_reach.protocol.hops import Done, Failed, HopRequest, Note, Rejected
from agent_reach.protocol.tasks import Error
from agent_reach_router.transports.a2a_numbers import fits_data_part, with_integers
from agent_reach_router.transports.channel import (
    Asked,
    Conversation,
    Outcome,
    Reply,
    TransportError,
    too_large,
)
from agent_reach_router.transports.connector import RemoteAttempt, content

# So many text parts in one artifact are the tokens of a stream.
_MANY_PARTS = 16
_MAX_CONTEXT_ID = 1024
_ENDED = {
    TaskState.TASK_STATE_COMPLETED,
    TaskState.TASK_STATE_REJECTED,
    TaskState.TASK_STATE_FAILED,
    TaskState.TASK_STATE_CANCELED,
}


def to_request(
    card: a2a.AgentCard, name: str, hop: HopRequest, attempt: RemoteAttempt
) -> a2a.SendMessageRequest:
    """The hop, or else the attempt's reply to a question."""
    own_modes = next((skill.input_modes for skill in card.skills if skill.id == name), None)
    takes_data = "application/json" in (own_modes or card.default_input_modes)
    payload = hop.intent if hop.intent and hop.payload in (None, {}) else hop.payload
    reply = attempt.reply
    message = a2a.Message(
        # The same across a takeover, for an agent that notices repeats.
        message_id=_id_of(reply) if reply else codec.digest([hop.task_id, hop.hop, hop.attempt]),
        task_id=attempt.remote_id,
        context_id=attempt.context_id,
        role=a2a.Role.ROLE_USER,
        parts=[
            _to_part(reply.answer if reply else payload, takes_data),
            *(
                a2a.Part(raw=content, filename=it.name, media_type=it.media_type)
                for it, content in attempt.files
            ),
        ],
        metadata={"skill_id": name} | ({"intent": hop.intent} if hop.intent else {}),
    )
    return a2a.SendMessageRequest(message=message)


def _id_of(reply: Reply) -> str:
    return codec.digest(reply.asked.wait_id)


def _to_part(payload: Any, takes_data: bool) -> a2a.Part:
    if isinstance(payload, dict) and list(payload) == ["text"] and type(payload["text"]) is str:
        payload = payload["text"]
    if isinstance(payload, str):
        return new_text_part(payload)
    if takes_data and isinstance(payload, dict) and fits_data_part(payload):
        return new_data_part(payload)
    return new_text_part(codec.to_json(payload).decode())


@dataclass
class _Artifact:
    parts: list[a2a.Part] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # one for each chunk that it came in
    was_appended_to: bool = False

    @classmethod
    def of(cls, parts: Sequence[a2a.Part], *, is_streamed: bool = False) -> "_Artifact":
        text = "".join(get_text_parts(parts)) if is_streamed else _as_lines(parts)
        return cls(list(parts), [text], is_streamed)


class RemoteTask:
    """The agent's side of one attempt, put together from its events."""

    def __init__(self, attempt: RemoteAttempt, max_bytes: int) -> None:
        self.has_heard = False  # of any event
        self._call = attempt
        self._max_bytes = max_bytes
        self._artifacts: dict[str, _Artifact] = {}
        self._streamed_bytes = 0
        self._said: Sequence[a2a.Part] = ()  # the agent's last message
        self._told: dict[str, str] | None = None  # the last progress
        # Until the agent has acted on an answer, its task still shows the question.
        self._answered = attempt.reply.asked.mark if attempt.reply else None
        self._has_answer = False

    @property
    def may_lack_answer(self) -> bool:
        """Nothing has shown that the attempt's reply has arrived."""
        return self._answered is not None and not self._has_answer

    def before_answer(self, task: a2a.Task, *, has_missed_stream: bool) -> Outcome | None:
        """Keeps what the agent made before it asked. Gives an outcome if it waits no longer."""
        self._on_task(task, has_missed_stream)
        self._answered = _mark(task.status)
        return self._on_status(task.status) if task.status.state in _ENDED else None

    def take(self, event: a2a.StreamResponse, *, has_missed_stream: bool = False) -> Outcome | None:
        """If it `has_missed_stream`, a task may hold chunks that were not seen being appended."""
        self.has_heard = True
        match event.WhichOneof("payload"):
            case "message":
                self._name("", event.message.context_id)
                return Done(_output([_Artifact.of([part]) for part in event.message.parts]))
            case "task":
                self._on_task(event.task, has_missed_stream)
                is_stale = self._is_answered(event.task.status)
                return None if is_stale else self._on_status(event.task.status)
            case "status_update":
                self._name(event.status_update.task_id, event.status_update.context_id)
                return self._on_status(event.status_update.status)
            case "artifact_update":
                self._name(event.artifact_update.task_id, event.artifact_update.context_id)
                return self._on_artifact(event.artifact_update)
        return None

    def _on_task(self, task: a2a.Task, has_missed_stream: bool) -> None:
        self._name(task.id, task.context_id)
        self._artifacts = {
            each.artifact_id or str(index): _Artifact.of(
                each.parts, is_streamed=self._is_streamed(each, has_missed_stream)
            )
            for index, each in enumerate(task.artifacts)
        }
        history = [*task.history]
        if reply := self._call.reply:  # what it said before the answer is no output
            ids = [each.message_id for each in history]
            self._has_answer |= _id_of(reply) in ids
            history = history[ids.index(_id_of(reply)) :] if _id_of(reply) in ids else []
        said = [each for each in history if each.role == a2a.Role.ROLE_AGENT]
        self._said = said[-1].parts if said else self._said

    def _is_answered(self, status: a2a.TaskStatus) -> bool:
        """Some agents move an answered question to the history, and keep the state for a while."""
        if self._answered is None or status.state != TaskState.TASK_STATE_INPUT_REQUIRED:
            return False
        (was_at, was_said), (at, said) = self._answered.split(" "), _mark(status).split(" ")
        return said == was_said if said else at == was_at

    def _is_streamed(self, artifact: a2a.Artifact, has_missed_stream: bool) -> bool:
        known = self._artifacts.get(artifact.artifact_id, _Artifact())
        is_unseen = has_missed_stream and known.parts != list(artifact.parts)
        return known.was_appended_to or (is_unseen and _look_like_chunks(artifact.parts))

    def _name(self, remote_id: str, context_id: str) -> None:
        call = self._call
        is_new = bool(remote_id) and call.remote_id is None
        if 0 < len(context_id) <= _MAX_CONTEXT_ID and context_id != call.context_id:
            call.context_id = context_id
        elif not is_new:
            return
        call.remote_id = call.remote_id or remote_id or None
        call.on_named(Conversation(call.remote_id, call.context_id))
        if is_new:
            call.is_named.set()
            message = f"the agent's own id for this task is {remote_id}"
            data = {"level": "info", "message": message, "remote_task_id": remote_id}
            self._call.note(Note("log", data))

    def _on_artifact(self, update: a2a.TaskArtifactUpdateEvent) -> Outcome | None:
        parts, text = update.artifact.parts, _as_lines(update.artifact.parts)
        artifact = self._artifacts.setdefault(update.artifact.artifact_id, _Artifact())
        if not update.append:
            self._streamed_bytes -= sum(part.ByteSize() for part in artifact.parts)
            artifact.parts, artifact.texts = [], []
        artifact.parts += parts
        artifact.texts += filter(None, [text])
        artifact.was_appended_to = update.append
        self._streamed_bytes += sum(part.ByteSize() for part in parts)
        if text:
            self._call.note(Note("text", text))
        return too_large(self._max_bytes) if self._streamed_bytes > self._max_bytes else None

    def _on_status(self, status: a2a.TaskStatus) -> Outcome | None:
        self._said, self._answered = status.message.parts or self._said, None
        text = "\n".join(get_text_parts(status.message.parts))
        match status.state:
            case TaskState.TASK_STATE_COMPLETED:
                said = [_Artifact.of([part]) for part in self._said]
                return Done(_output(list(self._artifacts.values()) or said))
            case TaskState.TASK_STATE_REJECTED:
                return Rejected(text)
            case TaskState.TASK_STATE_FAILED:
                return Failed(Error("agent_failed", text or "the agent gave no reason"))
            case TaskState.TASK_STATE_CANCELED:
                return Failed(Error("agent_cancelled", text or "it was cancelled at the agent"))
            case TaskState.TASK_STATE_INPUT_REQUIRED if self._call.remote_id:
                return Asked(self._call.remote_id, _question(status.message.parts), _mark(status))
            case TaskState.TASK_STATE_AUTH_REQUIRED:
                return TransportError("input_required", f"the agent asks for authorisation: {text}")
        if text and self._told != (progress := {"message": text}):
            self._told = progress
            self._call.note(Note("progress", progress))
        return None


def _question(parts: Sequence[a2a.Part]) -> str:
    data = (codec.to_json(each).decode() for each in with_integers(get_data_parts(parts)))
    lines = filter(None, [*get_text_parts(parts), *data])
    return "\n".join(lines) or "The agent asks for input, and does not say what."


def _mark(status: a2a.TaskStatus) -> str:
    message = status.message
    said = codec.digest([message.message_id, _question(message.parts)]) if message.parts else ""
    return f"{status.timestamp.ToMilliseconds()} {said}"


def _as_lines(parts: Sequence[a2a.Part]) -> str:
    texts = list(filter(None, get_text_parts(parts)))
    breaks = (
        "" if "\n" in before[-1] + after[0] or _is_mid_sentence(before, after) else "\n"
        for before, after in pairwise(texts)
    )
    return "".join(text + next(breaks, "") for text in texts)


def _look_like_chunks(parts: Sequence[a2a.Part]) -> bool:
    """A stored task has a part for each chunk that was appended, and nothing that says so."""
    texts = list(filter(None, get_text_parts(parts)))
    return len(texts) >= _MANY_PARTS or any(starmap(_is_mid_sentence, pairwise(texts)))


def _is_mid_sentence(before: str, after: str) -> bool:
    """They meet at a space between words, which an indent is not."""
    return before[-1] == " " or (after[0] == " " and after[1:2].isalpha())


def _output(artifacts: list[_Artifact]) -> dict[str, Any]:
    parts = [part for artifact in artifacts for part in artifact.parts]
    texts = ("".join(artifact.texts) for artifact in artifacts)
    return content(
        "\n".join(filter(None, texts)),
        with_integers(get_data_parts(parts)),
        [_file(part) for part in parts if part.WhichOneof("content") in ("raw", "url")],
    )


def _file(part: a2a.Part) -> dict[str, Any]:
    where = {"url": part.url} if part.url else {"base64": base64.b64encode(part.raw).decode()}
    return {"name": part.filename or None, "media_type": part.media_type or None, **where}
