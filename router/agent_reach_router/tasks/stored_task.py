"""A task as the journal holds it, and the small steps that every rule is made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from msgspec import UNSET, Struct

from agent_reach.net import tracing
from agent_reach.protocol import codec
from agent_reach.protocol.hops import Next
from agent_reach.protocol.names import moment, new_id
from agent_reach.protocol.tasks import (
    AT_REST,
    FINAL,
    Attempt,
    AttemptStatus,
    Error,
    Hold,
    HoldKind,
    StepRecord,
    TaskRecord,
)
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings.flows import Step
from agent_reach_router.journal.side_effects import Level
from agent_reach_router.journal.task_writes import EventRow, Rider
from agent_reach_router.redaction import Mask
from agent_reach_router.tasks import lifecycle
from agent_reach_router.tasks.flow_state import Ending, FlowState

_HOLD_KINDS: dict[lifecycle.Move, HoldKind] = {
    "ask_approval": "approval",
    "ask_person": "human",
    "pause": "pause",
}


def attempt_id(started_at: datetime) -> int:
    """Unlike its number, this stays an attempt's own when its task is retried."""
    return round(started_at.timestamp() * 1e6)


class Flight(Struct):
    """The attempt that is out with an agent: the last of the record's."""

    hop_token: str
    at_most_once: bool
    timeout_sec: float | None
    payload: Any = UNSET  # if it is not the hop's own, but came with a rejection's suggestion
    is_estimate: bool = False  # the timeout is from `avg_duration_sec`, and progress restarts it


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
    # Whose may_use applies: the caller, then each agent that hands off. None where server.yaml
    # itself has chosen the skill, as for a flow's step.
    acting_id: str | None
    traceparent: str  # of whatever submitted the task
    # Grows whenever the task gets a new driver. A driver acts only under the epoch it began with.
    epoch: int = 0
    clock_stopped_at: float | None = None
    inherits_deadline: bool = False  # from a `timeout_sec` above it, or its flow's
    depth: int = 0  # of delegation
    hop: int = 1
    next: Next | None = None  # who is wanted for this hop; None means as the request says
    suggestion: Next | None = None  # from the last rejection
    # Attempts before this index count against no limit: they are of earlier hops, or a person has
    # since sent the task on.
    round_start: int = 0
    has_fitted: bool = False  # a live skill has been found for this hop
    not_before: float = 0.0  # the next attempt
    approval: Approval | None = None  # for this hop
    visits: list[str] = []  # the skill and payload of each finished hop, to notice loops
    pause_requested: bool = False
    # Calls under one scope can repeat each other. A retry keeps the scope of the task it retries.
    call_scope: str | None = None
    # Of a sub-task: its root's call_scope, and the hops that lead to it.
    tree: str | None = None
    levels: tuple[Level, ...] = ()
    # An at_most_once hop has been started, or a person has ended it: only a person retries it.
    is_final_word: bool = False
    mask: Mask | None = None  # what a flow's calls hide, for the run and all below it
    flight: Flight | None = None
    flow: FlowState | None = None


@dataclass(slots=True)
class Entry:
    record: TaskRecord
    progress: Progress
    revision: int = 0  # 0 until the first commit
    owner: str | None = None
    labels: set[str] = field(default_factory=set)  # under which the journal lists it
    # Not yet committed. Every change adds an event, so a rule that adds none has changed nothing.
    events: list[EventRow] = field(default_factory=list)
    precondition: Rider | None = None  # of its first commit

    @property
    def at_rest(self) -> bool:
        return self.record.state in AT_REST

    @property
    def is_held_by_call(self) -> bool:
        hold = self.record.hold
        return self.record.state == "awaiting_approval" and bool(hold and "call_id" in hold.pending)

    @property
    def needs_driver(self) -> bool:
        """During a hold, a router stays with the task only while something of it is under way."""
        if not self.at_rest:
            return True
        if self.progress.flow:
            return bool(self.record.hold and self.has_steps_under_way)
        return self.is_held_by_call

    @property
    def is_accepted(self) -> bool:
        """Whether it is past the point at which its caller can be told that nobody fits."""
        record = self.record
        return bool(self.progress.has_fitted or record.parent_task_id or record.schedule_id) or any(
            each.started_at >= record.created_at for each in record.attempts[-1:]
        )

    @property
    def is_firm(self) -> bool:
        """Someone has set its deadline. The default one gives way to sub-tasks and long hops."""
        return self.record.request.timeout_sec is not None or self.progress.inherits_deadline

    @property
    def has_yet_to_start_clock(self) -> bool:
        return self.progress.clock_stopped_at == self.record.created_at.timestamp()

    @property
    def has_steps_under_way(self) -> bool:
        return any(each.state in ("running", "compensating") for each in self.record.steps)

    @property
    def flow(self) -> FlowState:
        assert self.progress.flow is not None
        return self.progress.flow

    def step(self, step_id: str) -> tuple[Step, StepRecord]:
        position = self.flow.definition.positions[step_id]
        return self.flow.definition.steps[position], self.record.steps[position]

    @property
    def call_scope(self) -> str:
        return self.progress.call_scope or f"{self.record.task_id} {self.record.identity_id}"

    @property
    def tree(self) -> str:
        return self.progress.tree or self.call_scope

    def scope_of(self, part: int | str) -> str:
        """Of a hop, or of a flow's piece of work."""
        return f"{self.call_scope[:16]} {codec.digest([self.call_scope, part])}"

    def level_of(self, attempt: Attempt) -> Level:
        return Level(self.scope_of(attempt.hop), attempt_id(attempt.started_at))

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

    def time_left_sec(self, now: float) -> float:
        """Under the default deadline, a hop that has a timeout of its own gets all of that."""
        flight = self.progress.flight
        outlives = flight and flight.timeout_sec and not self.is_firm
        return math.inf if outlives else self.remaining_sec(now)

    def is_flying(self, hop_token: str) -> bool:
        flight = self.progress.flight
        return flight is not None and flight.hop_token == hop_token

    def event(self, kind: str, data: Any, now: float) -> EventRow:
        attempt = self.record.attempts[-1].attempt if self.progress.flight else None
        return EventRow(now, kind, self.progress.hop, attempt, codec.to_json(data))

    def tell(self, kind: str, data: Any, now: float) -> None:
        self.events.append(self.event(kind, data, now))

    def move(self, move: lifecycle.Move) -> None:
        """A held call goes on holding its task while the hop finds another agent."""
        record = self.record
        record.waiting_for = None
        if self.is_held_by_call and not self.progress.flow:
            if move in ("dispatch", "wait"):
                return
            record.state = "running" if move != "carry_on" else record.state
        record.state, record.hold = lifecycle.after(record.state, move), None

    def stop_clock(self, now: float) -> None:
        self.progress.clock_stopped_at = self.progress.clock_stopped_at or now

    def start_clock(self, now: float) -> None:
        if self.progress.clock_stopped_at:
            self.progress.deadline = now + self.remaining_sec(now)
            self.progress.clock_stopped_at = None

    def set_clock(self, now: float, *, stopped: bool) -> None:
        if stopped != (self.progress.clock_stopped_at is not None):
            (self.stop_clock if stopped else self.start_clock)(now)
            self.tell("clock_stopped" if stopped else "clock_started", {}, now)

    def land(
        self,
        status: AttemptStatus,
        error: Error | None,
        now: float,
        *,
        is_put_off: bool = False,
        **more: Any,
    ) -> None:
        """End the attempt in flight. One that `is_put_off` has done nothing, and costs nothing."""
        attempt = self.record.attempts[-1]
        attempt.status, attempt.error = status, error
        attempt.counts, may_run_again = not is_put_off, is_put_off or status == "rejected"
        if (flight := self.progress.flight) and flight.at_most_once and not may_run_again:
            self.progress.is_final_word = status != "handoff"
        attempt.duration_ms = round(max(now - attempt.started_at.timestamp(), 0) * 1000, 3)
        data = {"status": status, "error": error, "duration_ms": attempt.duration_ms, **more}
        self.tell("attempt_finished", data, now)
        self.end_flight(now)

    def end_flight(self, now: float) -> None:
        self.progress.flight = None
        if not self.is_held_by_call:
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
        self.take_hold(move, Hold(new_id(), reason, expires_at, pending, _HOLD_KINDS[move]), now)

    def take_hold(self, move: lifecycle.Move, hold: Hold, now: float) -> None:
        self.move(move)
        self.stop_clock(now)
        self.record.hold = hold
        data = {"state": self.record.state, "hold_id": hold.hold_id, "reason": hold.reason}
        self.tell("held", data | {"kind": hold.kind}, now)

    def release(self, now: float) -> None:
        """Lift a hold that was about a part of the task, which goes on."""
        hold = self.record.hold
        self.move("carry_on")
        self.start_clock(now)
        self.tell("released", {"hold_id": hold and hold.hold_id}, now)

    def stop(self, move: lifecycle.Move, error: Error, now: float) -> None:
        """End early. A flow's run only begins to: its driver first undoes what it has done."""
        run = self.progress.flow
        if run is None or self.record.state in FINAL:
            return self.finish(move, error, now)
        if run.ending is None:
            run.ending = Ending(move, error)
            self.tell("ending", {"error": error}, now)
            if self.record.hold and not run.asking and not self.is_held_by_call:
                self.release(now)

    def finish(self, move: lifecycle.Move, error: Error | None, now: float) -> None:
        self.move(move)
        if self.progress.flight:
            self.land("timed_out" if move == "time_out" else "cancelled", error, now)
        self.record.error, self.record.finished_at = error, moment(now)
        self.tell("finished", {"state": self.record.state, "error": error}, now)


# Changes an entry in place, given the settings and the time. It may be applied again, to a fresher
# entry, if another change was committed first.
Rule = Callable[[Entry, Settings, float], None]
