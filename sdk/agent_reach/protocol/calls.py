"""Calls to outside systems, as agents and operators see them."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.names import Id, Name
from agent_reach.protocol.tasks import Error, Hold

CallState = Literal[
    "running",
    "awaiting_approval",
    "delivered",
    "degraded",
    "failed",
    "unknown",
    "denied",
    "discarded",
    "refused",
]
OPEN: frozenset[CallState] = frozenset({"running", "awaiting_approval"})
DEAD_LETTERS: frozenset[CallState] = frozenset({"failed", "unknown"})

# On each reply of `/reach` whose body is the record of a call, and not a problem.
CALL_ID_HEADER = "Agent-Reach-Call-Id"
# With it, an agent reads a call that an earlier attempt at its task has made.
HOP_TOKEN_HEADER = "Agent-Reach-Hop-Token"

RequestId = Annotated[str, Meta(pattern=r"^[^\x00-\x1f]+$(?!\n)", max_length=256)]


class CallRequest(Struct, omit_defaults=True):
    action: Name | None = None
    params: Any = field(default_factory=dict)
    request_id: RequestId | None = None
    task_id: Id | None = None
    hop_token: Annotated[str, Meta(max_length=256)] | None = None


class Result(Struct, frozen=True):
    status: int | None  # None when `default_result` stands in
    data: Any


class CallAttempt(Struct, frozen=True):
    target_id: str
    started_at: datetime
    duration_ms: float
    status: int | None
    error: Error | None


class Intervention(Struct, frozen=True):
    """Something that a person did to a call."""

    at: datetime
    by: str
    action: Literal["approve", "deny", "retry", "discard"]
    note: str = ""


class CallRecord(Struct, kw_only=True):
    call_id: str
    request_id: str | None = None
    task_id: str | None = None
    identity_id: str | None  # None for a refusal of an unknown token
    target_id: str
    action: str | None = None
    params: Any = None
    extra: dict[str, Any] = {}  # the body's other fields, for a target without actions
    state: CallState
    result: Result | None = None
    error: Error | None = None
    attempt_count: int = 0
    served_by: str | None = None
    deduplicated: bool = False
    repeat_count: int = 0
    hold: Hold | None = None
    created_at: datetime
    duration_ms: float | None = None
    attempts: list[CallAttempt] = []
    interventions: list[Intervention] = []

    @property
    def data(self) -> Any:
        """The target's reply: parsed if it is JSON, else its text."""
        return self.result.data if self.result else None


class Remark(Struct, forbid_unknown_fields=True):
    note: Annotated[str, Meta(max_length=4096)] = ""


class CallError(AgentReachError):
    """A call did not do its job. `call` is its record, or None if the gateway refused it.

    Left uncaught in a handler, it fails the task without another attempt: the gateway has already
    retried as far as is safe.
    """

    call: CallRecord | None = None
