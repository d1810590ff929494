"""A task's record, timeline, sub-tasks and calls, laid out on one axis of time. No I/O."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

from agent_reach.protocol.calls import OPEN, CallRecord
from agent_reach.protocol.tasks import Attempt, Event, StepRecord, TaskRecord
from agent_reach_registry.console.formats import outcome

# What ends each kind of wait, besides the end of the task.
_WAIT_ENDS = {
    "queued": {"attempt_started", "held"},
    "held": {"approved", "denied", "resolved", "released", "resumed", "attempt_finished"}
    | {"question_withdrawn", "given_up", "ending"},
}
_SHOWN_ELSEWHERE = {
    *("attempt_started", "attempt_finished", "handoff", "busy", "text", "call", "delegated"),
    *("queued", "held", "released", "finished"),
}
# A run names each sub-task and call after its step's position, as in `2-pay` and `2-pay.undo`.
_PIECE = re.compile(r"(\d+)-")
_WHO = ("agent_id", "instance_id", "skill_id")


class ContextChange(NamedTuple):
    kind: Literal["added", "dropped", "refused"]
    pointer: str
    value: Any


@dataclass
class Span:
    kind: Literal["attempt", "step", "queued", "held", "subtask", "call"]
    key: str  # unique in its waterfall, and the same at each refresh
    label: str
    state: str
    start_sec: float  # after the task was made; negative for a hop that a retry carried over
    end_sec: float
    detail: str = ""
    link: tuple[str, str] | None = None
    piece: str = ""  # its name, if it is part of a run
    children: list["Span"] = field(default_factory=list)
    details: "AttemptDetails | None" = None  # for an attempt
    step: StepRecord | None = None

    @property
    def seconds(self) -> float:
        return max(self.end_sec - self.start_sec, 0)


@dataclass
class AttemptDetails:
    """An attempt, and the events that belong to it."""

    attempt: Attempt
    events: list[Event]

    @property
    def why(self) -> dict[str, Any]:
        """Whatever the router recorded about its choice."""
        started = self._last("attempt_started")
        why = {key: value for key, value in started.items() if key not in _WHO}
        return {"matched_by": self.attempt.matched_by} | why

    @property
    def traceback(self) -> str | None:
        return self._last("attempt_finished").get("traceback")

    @property
    def text(self) -> str:
        return "".join(str(each.data) for each in self.events if each.type == "text")

    @property
    def notes(self) -> list[Event]:
        return [each for each in self.events if each.type not in _SHOWN_ELSEWHERE]

    @property
    def handoff(self) -> dict[str, Any]:
        return self._last("handoff")

    @property
    def context_changes(self) -> list[ContextChange]:
        """A replacement shows as what it dropped and what it added: for lists, item by item."""
        change = self.handoff.get("context_change", {})
        found = [ContextChange("added", *each) for each in change.get("added", {}).items()]
        for pointer, both in change.get("replaced", {}).items():
            old, new = both["old"], both["new"]
            if isinstance(old, list) and isinstance(new, list):
                dropped, added = _not_in(new, old), _not_in(old, new)
                if dropped or added:  # else only their order has changed
                    old, new = dropped, added
            found += [ContextChange("dropped", pointer, old)] * (old != [])
            found += [ContextChange("added", pointer, new)] * (new != [])
        return found + [
            ContextChange("refused", *each) for each in change.get("refused", {}).items()
        ]

    @property
    def has_lost_context(self) -> bool:
        """A new state or plan is routine. This is about what was collected, or was refused."""
        return any(
            kind == "refused" or (kind == "dropped" and pointer.startswith("/collected/"))
            for kind, pointer, _ in self.context_changes
        )

    def _last(self, kind: str) -> dict[str, Any]:
        return next((each.data for each in reversed(self.events) if each.type == kind), {})


class Waterfall:
    def __init__(
        self,
        task: TaskRecord,
        events: Sequence[Event],
        subtasks: Sequence[TaskRecord],
        calls: Sequence[CallRecord],
        now: datetime,
    ) -> None:
        self._began = task.created_at
        self._now_sec = self._at(now)
        self.total_sec = max(self._at(task.finished_at or now), 0)
        attempts, waits = list(self._attempts(task, events)), list(self._waits(events))
        own = [each for each in attempts if each.start_sec >= 0]
        steps = list(self._steps(task))
        inner = [*waits, *map(self._subtask, subtasks), *self._calls(calls, events)]
        holds = [each for each in waits if each.kind == "held"]
        # A run's compensations are outside its steps' time.
        work = [*steps, *(each for each in inner if each.link)] if steps else own
        self.held_sec = self._covered_sec(holds)
        self.run_sec = self._covered_sec([*work, *holds]) - self.held_sec
        self.queued_sec = max(self.total_sec - self.run_sec - self.held_sec, 0)
        self.last_attempt = attempts[-1] if attempts else None

        self.spans = [*attempts, *steps]
        for span in sorted(inner, key=lambda each: each.start_sec):
            during = (
                each for each in own if each.start_sec <= span.start_sec < each.end_sec - 1e-5
            )
            parent = _step_of(span, steps) or next(during, None)
            (parent.children if parent else self.spans).append(span)
        self.spans.sort(key=lambda each: each.start_sec)

    def percent(self, seconds: float) -> float:
        return round(100 * min(max(seconds / (self.total_sec or 1), 0), 1), 2)

    def _at(self, moment: datetime) -> float:
        return (moment - self._began).total_seconds()

    def _covered_sec(self, spans: Iterable[Span]) -> float:
        """How much of the task's time falls within any of them."""
        covered = reached = 0.0
        for span in sorted(spans, key=lambda each: each.start_sec):
            end = min(span.end_sec, self.total_sec)
            covered += max(end - max(span.start_sec, reached), 0)
            reached = max(reached, end)
        return covered

    def _steps(self, task: TaskRecord) -> Iterator[Span]:
        """Those that have not started come last."""
        for number, step in enumerate(task.steps, 1):
            start = self._at(step.started_at) if step.started_at else math.inf
            end = self._at(step.finished_at) if step.finished_at else self.total_sec
            key = f"step-{number}"
            yield Span("step", key, step.step_id, step.state, start, end, step.work, step=step)

    def _attempts(self, task: TaskRecord, events: Sequence[Event]) -> Iterator[Span]:
        of_attempt = defaultdict[tuple[int | None, int | None], list[Event]](list)
        last_of_hop = {each.hop: each.attempt for each in task.attempts}
        for event in events:
            # A handoff is told once its attempt has ended, so it names only the hop.
            number = last_of_hop.get(event.hop or 0) if event.type == "handoff" else event.attempt
            of_attempt[event.hop, number].append(event)
        for each in task.attempts:
            start = self._at(each.started_at)
            end = self.total_sec if each.duration_ms is None else start + each.duration_ms / 1000
            details = AttemptDetails(each, of_attempt[each.hop, each.attempt])
            key = f"hop-{each.hop}-{each.attempt}"
            yield Span("attempt", key, each.skill_id, each.status, start, end, details=details)

    def _waits(self, events: Sequence[Event]) -> Iterator[Span]:
        wait: Span | None = None
        for event in events:
            if wait and (event.type in _WAIT_ENDS[wait.kind] or event.type in _WAIT_ENDS):
                wait.end_sec, wait = self._at(event.at), None
            if event.type in _WAIT_ENDS:
                kind: Any = event.type
                label, key = "On hold" if kind == "held" else "Queued", f"wait-{event.seq}"
                reason = event.data.get("reason", "")
                wait = Span(kind, key, label, kind, self._at(event.at), self.total_sec, reason)
                yield wait

    def _subtask(self, task: TaskRecord) -> Span:
        asked = task.request
        label = (
            asked.flow or asked.skill_id or ", ".join(asked.tags) or asked.intent or task.task_id
        )
        start = self._at(task.created_at)
        end = self._at(task.finished_at) if task.finished_at else self._now_sec
        detail, link = task.error.detail if task.error else "", ("tasks", task.task_id)
        key, piece = f"task-{task.task_id}", task.task_id.partition(":")[2]
        return Span("subtask", key, label, task.state, start, end, detail, link, piece)

    def _calls(self, calls: Sequence[CallRecord], events: Sequence[Event]) -> Iterator[Span]:
        for call in calls:
            start, label = self._at(call.created_at), _call_label(call.target_id, call.action)
            end = self._now_sec if call.state in OPEN else start + (call.duration_ms or 0) / 1000
            status = call.result and call.result.status
            detail = call.error.detail if call.error else f"HTTP {status}" if status else ""
            key, link, piece = f"call-{call.call_id}", ("calls", call.call_id), call.request_id
            yield Span("call", key, label, outcome(call), start, end, detail, link, piece or "")
        for event in events:
            if event.type == "call" and (data := event.data).get("deduplicated"):
                at, label = self._at(event.at), _call_label(data["target_id"], data["action"])
                detail, link = "a repeat, so not sent again", ("calls", data["call_id"])
                state = "refused" if data.get("effect") == "refused" else data["state"]
                yield Span("call", f"repeat-{event.seq}", label, state, at, at, detail, link)


def _call_label(target_id: str, action: str | None) -> str:
    return f"{target_id}:{action}" if action else target_id


def _step_of(span: Span, steps: list[Span]) -> Span | None:
    found = _PIECE.match(span.piece)
    return next((each for each in steps if found and each.key == f"step-{found[1]}"), None)


def _not_in(others: list[Any], items: list[Any]) -> list[Any]:
    known = set(map(repr, others))
    return [each for each in items if repr(each) not in known]
