"""A task as the journal holds it, and the small steps that every rule is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec import UNSET, Struct

from agent_reach.net import tracing
from agent_reach.protocol import codec
from agent_reach.protocol.hops import Next
from agent_reach.protocol.names import moment, new_id
from agent_reach.protocol.tasks import (
    FINAL,
    HELD,
    Attempt,
    AttemptStatus,
    Error,
    Hold,
    TaskRecord,
)
from agent_reach.server.settings import Settings
from agent_reach_router.journal.task_writes import EventRow
from agent_reach_router.tasks import lifecycle


class Flight(Struct):
    """The attempt that is out with an agent: the last of the record's."""

    hop_token: str
    at_most_once: bool
    timeout_sec: float | None
    payload: Any = UNSET  # if it is not the hop's own, but came with a rejection's suggestion


class Approval(Struct, frozen=True):
    """What a person saw. It covers no other skill and no other payload."""

    skill_id: str
    payload_digest: str

    @classmethod
    def of(cls, skill_id: str, payload: Any) -> "Approval":
        return cls(skill_id, codec.digest(payload))


class Progress(Struct, omit_defaults=True):
    """What a router needs to carry a task on, and callers do not see."""

    deadline: float
    # Whose may_use applies: the caller, then each agent that hands off.
    acting_id: str
    traceparent: str  # of whatever submitted the task
    # Grows whenever the task gets a new driver. A driver acts only under the epoch it began with.
    epoch: int = 0
    clock_stopped_at: float | None = None
    depth: int = 0  # of delegation
    hop: int = 1
    next: Next | None = None  # who is wanted for this hop; None means as the request says
    suggestion: Next | None = None  # from the last rejection
    # Attempts before this index count against no limit: they are of earlier hops, or a person has
    # since sent the task on.
    round_start: int = 0
    approval: Approval | None = None  # for this hop
    visits: list[str] = []  # the skill and payload of each finished hop, to notice loops
    pause_requested: bool = False
    # Calls under one scope can repeat each other. A retry keeps the scope of the task it retries.
    call_scope: str | None = None
    flight: Flight | None = None


@dataclass(slots=True)
class Entry:
    record: TaskRecord
    progress: Progress
    revision: int = 0  # 0 until the first commit
    owner: str | None = None
    labels: set[str] = field(default_factory=set)  # under which the journal lists it
    # Not yet committed. Every change adds an event, so a rule that adds none has changed nothing.
    events: list[EventRow] = field(default_factory=list)

    @property
    def at_rest(self) -> bool:
        return self.record.state in FINAL or self.record.state in HELD

    @property
    def is_held_by_call(self) -> bool:
        """The one hold during which a router stays with the task: its handler is still waiting."""
        return self.record.hold is not None and self.progress.flight is not None

    @property
    def call_scope(self) -> str:
        return self.progress.call_scope or f"{self.record.task_id} {self.record.identity_id}"

    @property
    def traceparent(self) -> str:
        """Of the task's own span."""
        return tracing.child(self.progress.traceparent, self.record.task_id)

    @property
    def attempt_name(self) -> str:
        attempt = self.record.attempts[-1]
        return f"{self.record.task_id} {attempt.hop} {attempt.attempt}"

    @property
    def attempt_traceparent(self) -> str:
        return tracing.child(self.progress.traceparent, self.attempt_name)

    @property
    def wanted(self) -> Next:
        task = self.record.request
        return self.progress.next or Next(task.tags, task.skill_id, task.intent, task.fallback_tags)

    @property
    def payload(self) -> Any:
        given = self.progress.next
        return self.record.request.payload if not given or given.payload is UNSET else given.payload

    @property
    def round(self) -> list[Attempt]:
        return self.record.attempts[self.progress.round_start :]

    def payload_of(self, flight: Flight) -> Any:
        return self.payload if flight.payload is UNSET else flight.payload

    def remaining_sec(self, now: float) -> float:
        return self.progress.deadline - (self.progress.clock_stopped_at or now)

    def is_flying(self, hop_token: str) -> bool:
        flight = self.progress.flight
        return flight is not None and flight.hop_token == hop_token

    def event(self, kind: str, data: Any, now: float) -> EventRow:
        attempt = self.record.attempts[-1].attempt if self.progress.flight else None
        return EventRow(now, kind, self.progress.hop, attempt, codec.to_json(data))

    def tell(self, kind: str, data: Any, now: float) -> None:
        self.events.append(self.event(kind, data, now))

    def move(self, move: lifecycle.Move) -> None:
        self.record.state = lifecycle.after(self.record.state, move)
        self.record.hold = None

    def stop_clock(self, now: float) -> None:
        self.progress.clock_stopped_at = self.progress.clock_stopped_at or now

    def start_clock(self, now: float) -> None:
        if self.progress.clock_stopped_at:
            self.progress.deadline = now + self.remaining_sec(now)
            self.progress.clock_stopped_at = None

    def land(self, status: AttemptStatus, error: Error | None, now: float, **more: Any) -> None:
        """End the attempt in flight."""
        attempt = self.record.attempts[-1]
        attempt.status, attempt.error = status, error
        attempt.duration_ms = round(max(now - attempt.started_at.timestamp(), 0) * 1000, 3)
        data = {"status": status, "error": error, "duration_ms": attempt.duration_ms, **more}
        self.tell("attempt_finished", data, now)
        self.end_flight(now)

    def end_flight(self, now: float) -> None:
        """Whatever the attempt was waiting for no longer holds the task or its clock."""
        if self.is_held_by_call:
            self.move("carry_on")
        self.progress.flight = None
        self.start_clock(now)

    def hold(
        self,
        move: lifecycle.Move,
        reason: str,
        pending: dict[str, Any],
        settings: Settings,
        now: float,
    ) -> None:
        expires_at = moment(now + settings.router.hold_timeout_sec)
        self.take_hold(move, Hold(new_id(), reason, expires_at, pending), now)

    def take_hold(self, move: lifecycle.Move, hold: Hold, now: float) -> None:
        self.move(move)
        self.stop_clock(now)
        self.record.hold = hold
        data = {"state": self.record.state, "hold_id": hold.hold_id, "reason": hold.reason}
        self.tell("held", data, now)

    def finish(self, move: lifecycle.Move, error: Error | None, now: float) -> None:
        self.move(move)
        if self.progress.flight:
            self.land("timed_out" if move == "time_out" else "cancelled", error, now)
        self.record.error, self.record.finished_at = error, moment(now)
        self.tell("finished", {"state": self.record.state, "error": error}, now)


# Changes an entry in place, given the settings and the time. It may be applied again, to a fresher
# entry, if another change was committed first.
Rule = Callable[[Entry, Settings, float], None]
