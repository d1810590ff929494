"""Tasks as callers and operators see them."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, cast

from msgspec import UNSET, Meta, Struct, UnsetType, ValidationError, field

from agent_reach.protocol import hints
from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.names import Id, Name, Seconds, Tags
from agent_reach.protocol.usage import Budget, Usage

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")

State = Literal[
    "queued",
    "running",
    "waiting",
    "awaiting_approval",
    "awaiting_input",
    "needs_human",
    "paused",
    "succeeded",
    "cancelled",
    "denied",
    "unrouted",
    "failed",
    "timed_out",
]
HELD: frozenset[State] = frozenset({"awaiting_approval", "awaiting_input", "needs_human", "paused"})
FINAL: frozenset[State] = frozenset(
    {"succeeded", "cancelled", "denied", "unrouted", "failed", "timed_out"}
)
AT_REST = FINAL | HELD

AttemptStatus = Literal[
    "running",
    "done",
    "handoff",
    "rejected",
    "failed",
    "timed_out",
    "cancelled",
    "handed_back",
    "suspended",
]
StepState = Literal[
    "pending",
    "running",
    "succeeded",
    "skipped",
    "failed",
    "cancelled",
    "compensating",
    "compensated",
    "compensation_failed",
]
HoldKind = Literal["approval", "possible_repeat", "human", "input", "pause"]
Words = Annotated[str, Meta(max_length=4096)]
WaitReason = Literal[
    "agents_busy",
    "agent_away",
    "agent_unreachable",
    "skill_failing",
    "no_agent",
    "backoff",
    "retry_later",
    "matching",
    "settings_incomplete",
    "start_at",
    "earlier_turn",
    "signal",
    "timer",
]
MatchedBy = Literal["tags", "skill_id", "fallback_tags", "lexical", "embedding", "llm"]


MAX_LABELS = 16
Label = Annotated[str, Meta(pattern=r"^[^\x00-\x1f]+$(?!\n)", max_length=256)]
LabelKey = Annotated[str, Meta(pattern=r"^[^:\x00-\x1f]+$(?!\n)", max_length=64)]


class Task(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A piece of work, and who may do it: a skill with all of `tags`, or the one `skill_id`.

    `intent` is free text. It breaks ties, and stands in for tags that are absent or find nothing.
    """

    # The same id with the same content joins the same task. Left out, each submission gets its own.
    task_id: Id | None = None
    tags: Tags = []
    skill_id: Name | None = None
    intent: str | None = None
    flow: Name | None = None  # from server.yaml; it stands in place of those three
    fallback_tags: Tags = []
    on_unrouted: Literal["return", "needs_human", "wait"] = "return"
    payload: Any = field(default_factory=dict)
    context: dict[str, Any] = {}
    timeout_sec: Seconds | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    zone: Name | None = None
    policy: Name = "health"
    affinity_key: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    labels: Annotated[dict[LabelKey, Label], Meta(max_length=MAX_LABELS)] = {}
    on_behalf_of: Label | None = None  # the end user, as the caller names them
    session_id: Label | None = None
    start_at: Annotated[datetime, Meta(tz=True)] | None = None
    budget: Budget | None = None


class Error(Struct, frozen=True):
    code: str
    detail: str = ""


class Reason(Struct, frozen=True):
    """Why a candidate fell out of a placement, or why there was none."""

    code: str
    detail: str
    agent_id: str | None = None
    skill_id: str | None = None
    pointer: str | None = None  # the payload's field, for `schema_mismatch`
    score: float | None = None  # how well the skill matches the intent


class Hold(Struct, frozen=True):
    hold_id: str
    reason: str
    expires_at: datetime
    pending: dict[str, Any]  # what would be sent
    kind: HoldKind = "approval"
    task_id: str | None = None  # that it holds


class Waiting(Struct, frozen=True):
    """What a `waiting` task waits for, or why a `queued` one is not with an agent."""

    reason: WaitReason
    detail: str
    wanted: str  # the skill, tags or intent; the signal's name; or the session
    agent_id: str | None
    since: datetime
    until: datetime | None = None


class Attempt(Struct):
    hop: int
    attempt: int
    agent_id: str
    instance_id: str
    skill_id: str
    matched_by: MatchedBy
    started_at: datetime
    status: AttemptStatus = "running"
    output: Any = None
    error: Error | None = None
    duration_ms: float | None = None
    counts: bool = True  # against `router.max_attempts`, if it has failed
    version: str | None = None  # of the agent


class StepRecord(Struct):
    """Where one step of a flow's run stands."""

    step_id: str
    needs: list[str]
    work: str  # such as `task refunds` or `call billing:create`
    state: StepState = "pending"
    output: Any = None  # with `for_each`, a list
    error: Error | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    reason: str | None = None  # why it was skipped

    @property
    def target_id(self) -> str | None:
        kind, _, name = self.work.partition(" ")
        return name.partition(":")[0] if kind == "call" else None


class Erased(Struct, frozen=True):
    """Who had a record's content erased, and when they asked."""

    by: str
    at: datetime


class TaskRecord(Struct, kw_only=True):
    """Where a task stands. If it ended early, `output` is that of its last finished hop."""

    task_id: str
    state: State
    output: Any = None
    context: dict[str, Any]
    error: Error | None = None
    hold: Hold | None = None  # the one that its state is about
    holds: list[Hold] = []  # all that are open in it and below it, the oldest first
    waiting_for: Waiting | None = None
    reasons: list[Reason] = []
    request: Task
    identity_id: str
    parent_task_id: str | None = None
    root_task_id: str = ""  # its own id, unless it is a sub-task
    retry_of: str | None = None
    retried_as: str | None = None
    schedule_id: str | None = None
    created_at: datetime
    finished_at: datetime | None = None
    attempts: list[Attempt] = []
    steps: list[StepRecord] = []  # of a flow
    usage: Usage = Usage()  # its own, and that of all below it
    pause_requested: bool | UnsetType = UNSET  # from a pause until its resume
    erased: Erased | UnsetType = UNSET

    def __post_init__(self) -> None:
        if not self.root_task_id:
            self.root_task_id = self.parent_task_id or self.task_id

    def output_as(self, kind: "TypeForm[T]") -> T:
        """The output as that type. Raises TaskError unless the task has succeeded and it fits."""
        if self.state != "succeeded":
            how = f"ended as {self.state}" if has_ended(self) else f"is still {self.state}"
            cause = self.error or Error(self.state, self.hold.reason if self.hold else "")
            detail = f"the task {self.task_id} {how}" + f": {cause.detail}" * bool(cause.detail)
            raise TaskError(cause.code, detail, record=self)
        try:
            return cast(T, hints.convert(self.output, kind))
        except ValidationError as error:
            name = kind.__name__ if isinstance(kind, type) else kind
            detail = f"the output of the task {self.task_id} does not fit {name}: {error}"
            raise TaskError("type_mismatch", detail, status=422, record=self) from None


class TaskError(AgentReachError):
    """A task has no output of the type that was asked for. `record` says where it stands."""

    status = 409
    record: TaskRecord


def has_ended(record: TaskRecord) -> bool:
    """Also in a state that this version does not know."""
    return record.state in FINAL or record.finished_at is not None


class Event(Struct, frozen=True):
    """One line of a task's timeline. `seq` counts from 1, without gaps."""

    seq: int
    at: datetime
    type: str
    hop: int | None
    attempt: int | None
    data: Any
    task_id: str | None = None  # only in the stream of a tree


class Decision(Struct, frozen=True):
    """Where a task would go now."""

    state: Literal["routed", "unrouted"]
    agent_id: str | None = None
    skill_id: str | None = None
    instance_id: str | None = None
    matched_by: MatchedBy | None = None
    score: float | None = None  # of the intent's match if that decided, and otherwise of health
    reasons: list[Reason] = []
    version: str | None = None


class Candidate(Struct, frozen=True):
    """One skill on one instance."""

    agent_id: str
    instance_id: str
    skill: dict[str, Any]
    health_score: float
    history_success_rate: float
    region: str
    zone: str | None
    version: str | None = None


class Verdict(Struct, forbid_unknown_fields=True):
    """An operator's yes or no. It names the hold, so it cannot land on a later one."""

    hold_id: str
    note: Words = ""  # for operators


class Denial(Verdict, omit_defaults=True):
    reason: Words = ""  # for the caller


class Resolution(Verdict, omit_defaults=True):
    """An operator's answer to `needs_human`: one of `output`, `tags` and `error`.

    A hold that is about a call also takes what that call's own `resolve` does.
    """

    output: Any = UNSET
    tags: Tags | None = None
    error: Error | str | None = None
    applied: bool | None = None
    result: Any = UNSET
    same_as: Id | None = None


class Retry(Struct, forbid_unknown_fields=True, omit_defaults=True):
    task_id: Id | None = None  # of the new task; sent again, it joins that task
    again: bool = False  # even if an earlier retry is open, or has succeeded
    fresh: bool = False  # forget the steps and model replies that were kept
    budget: Budget | None = None  # a new total, in place of the old
