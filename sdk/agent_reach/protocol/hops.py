"""What a router and an agent tell each other about one hop."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, TypeVar

from msgspec import UNSET, Meta, Struct

from agent_reach.protocol.names import YEAR_SEC, Id, Name, Tags
from agent_reach.protocol.operations import Turn
from agent_reach.protocol.tasks import Error, Task

T = TypeVar("T")

# From the router, so that an agent can fail an oversized answer itself, and keep its link.
MAX_BODY_HEADER = "Agent-Reach-Max-Body-Bytes"
DEFAULT_MAX_BODY_BYTES = 4 * 1024 * 1024
# On an agent's 503, to say that it is stopping and had started the hop.
HANDED_BACK_HEADER = "Agent-Reach-Handed-Back"
# On an agent's reply: its time in seconds, from which the router reckons `sent_at`.
CLOCK_HEADER = "Agent-Reach-Clock"
# At `/mcp`, with a hop's token: how many seconds the client waits for a tool.
TOOL_TIMEOUT_HEADER = "Agent-Reach-Tool-Timeout"
# The key under which an output that has a schema of its own holds the files that came with it. No
# model's field can have that name.
ATTACHED = "_files"


class Rejection(Struct, frozen=True):
    agent_id: str
    skill_id: str
    reason: str


class HopRequest(Struct, kw_only=True):
    task_id: str
    hop: int
    attempt: int
    instance_id: str
    hop_token: str
    skill_id: str
    payload: Any
    intent: str | None = None
    context: dict[str, Any] = {}
    task_payload: Any = None
    previous: list[Any] = []
    rejections: list[Rejection] = []
    timeout_sec: float | None = None
    traceparent: str | None = None
    root_task_id: str = ""
    caller_id: str = ""
    labels: dict[str, str] = {}
    on_behalf_of: str | None = None
    session_id: str | None = None
    history: list[Turn] = []
    is_repeat: bool = False  # the hop may have been run before, and have steps that were kept
    # On the agent's own clock, and no later than the truth. None from a router that does not say.
    sent_at: float | None = None


class Next(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Who should take a hop, and with what."""

    tags: Tags = []
    skill_id: Name | None = None
    intent: str | None = None
    fallback_tags: Tags = []
    payload: Any = UNSET

    @property
    def names_someone(self) -> bool:
        return bool(self.tags or self.skill_id or self.intent)


class Done(Struct, tag_field="status", tag="done"):
    output: Any = None


class HandedOff(Struct, tag_field="status", tag="handoff", omit_defaults=True):
    next: Next
    output: Any = UNSET
    context: dict[str, Any] = {}


class Rejected(Struct, tag_field="status", tag="rejected"):
    reason: str = ""
    next: Next | None = None


class Failed(Struct, tag_field="status", tag="failed"):
    error: Error
    retryable: bool = False
    traceback: str | None = None
    # Set if something that the handler needs has said "not now". Then it costs no attempt.
    retry_after_sec: Annotated[float, Meta(ge=0, le=YEAR_SEC)] | None = None


class Deferred(Struct, tag_field="status", tag="retry_later"):
    """Nothing is wrong with the hop, but it cannot be done now. It costs no attempt."""

    after_sec: Annotated[float, Meta(ge=0, le=YEAR_SEC)] | None = None
    detail: str = ""


class Suspended(Struct, tag_field="status", tag="suspended"):
    """Run the handler again once any of these waits, sub-tasks or held calls has ended."""

    waiting_for: Annotated[list[Id], Meta(min_length=1, max_length=10_000)]


Answer = Done | HandedOff | Rejected | Failed | Deferred | Suspended

NoteType = Literal["progress", "text", "log", "usage"]


class Note(Struct):
    """Something that a running attempt adds to the timeline."""

    type: NoteType
    data: Any = None


def join_text(notes: Iterable[tuple[T, Note]]) -> Iterator[tuple[T, Note]]:
    """Make one note of each run of text. It keeps the stamp that came with the run's first."""
    for is_text, run in groupby(
        notes, lambda each: each[1].type == "text" and type(each[1].data) is str
    ):
        if is_text:
            pieces = list(run)
            yield pieces[0][0], Note("text", "".join(note.data for _, note in pieces))
        else:
            yield from run


class PostedNote(Struct):
    """A note sent over HTTP. `ping` adds nothing: it only asks if the attempt is still wanted."""

    hop_token: str
    type: NoteType | Literal["ping"]
    data: Any = None


class Delegation(Struct, forbid_unknown_fields=True):
    hop_token: str
    task: Task
    key: Id | None = None  # names the sub-task within its hop, whatever the two tasks' ids
