"""Who passes work to whom, read off the latest tasks and calls."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import pairwise

from msgspec import Struct

from agent_reach.protocol import codec
from agent_reach_hosting.protocol.overview import FAILURES, Edge, EdgeKind, TrafficMap
from agent_reach_router.journal.script import Row
from agent_reach_router.placement.fleet import Fleet

_FAILED_CALLS = "failed", "unknown", "degraded"
_FAILED_ATTEMPTS = "failed", "timed_out", "rejected"
_GIVEN_UP = *FAILURES, "needs_human"
_MAX_NAME = 128
_BY_INTENT = "(an intent)"

# The kind of an edge, its two ends, and whether this passage along it failed.
_Passage = tuple[EdgeKind, str, str, bool]


class _Attempt(Struct):
    hop: int
    skill_id: str
    status: str
    started_at: datetime


class _Wanted(Struct, frozen=True):
    """A request, or the `next` of a handoff."""

    flow: str | None = None
    skill_id: str | None = None
    tags: tuple[str, ...] = ()


class _Execution(Struct, frozen=True):
    hop: int = 1
    next: _Wanted | None = None


class _Trail(Struct):
    """What the map needs of a task. Payloads and outputs are not decoded."""

    task_id: str
    state: str
    created_at: datetime
    parent_task_id: str | None
    request: _Wanted
    attempts: list[_Attempt]
    retry_of: str | None = None
    execution: _Execution = _Execution()

    def has_run(self, attempt: _Attempt) -> bool:
        """False of a hop that a retry has carried over from the task before it."""
        return not self.retry_of or attempt.started_at >= self.created_at

    @property
    def wanted(self) -> _Wanted:
        """For its present hop."""
        return self.execution.next or self.request

    @property
    def is_stranded(self) -> bool:
        """It has failed, or needs a person, and no agent has had its present hop."""
        is_untried = not self.attempts or self.attempts[-1].status == "handoff"
        return is_untried and self.state in _GIVEN_UP


def draw(tasks: Sequence[tuple[bytes, bytes]], calls: Sequence[Row], fleet: Fleet) -> TrafficMap:
    """Each task is its record and its execution."""
    trails = []
    for record, execution in tasks:
        trails.append(codec.from_json(record, _Trail))
        trails[-1].execution = codec.from_json(execution, _Execution)
    by_id, meant = {trail.task_id: trail for trail in trails}, _namer(trails, fleet)
    passages = Counter([*_handoffs(trails, meant), *_subtasks(by_id, meant), *_calls(calls, by_id)])
    edges = [
        Edge(*ends, passages[*ends, False] + passages[*ends, True], passages[*ends, True])
        for ends in sorted({each[:3] for each in passages})
    ]
    skills = Counter(it.skill_id for each in trails for it in each.attempts if each.has_run(it))
    flows = Counter(each.request.flow for each in trails if each.request.flow)
    began = (each for each in trails if each.attempts and not each.parent_task_id)
    first_skills = sorted({each.attempts[0].skill_id for each in began})
    return TrafficMap(len(trails), len(calls), skills, flows, edges, first_skills)


def _namer(trails: Sequence[_Trail], fleet: Fleet) -> Callable[[_Wanted], str]:
    """Names the skill that a hop was meant for, so that its failures join its successes."""
    went_to = {
        each.wanted: each.attempts[-1].skill_id
        for each in reversed(trails)
        if each.attempts and each.attempts[-1].status != "handoff"
    }

    def meant(wanted: _Wanted) -> str:
        if wanted.skill_id or not wanted.tags:
            return wanted.skill_id or _BY_INTENT
        if wanted not in went_to:
            offers = (offer for group in fleet.lookup(wanted.tags) for offer in group.offers)
            went_to[wanted] = min(
                (it.skill.skill_id for it in offers), default=", ".join(wanted.tags)[:_MAX_NAME]
            )
        return went_to[wanted]

    return meant


def _handoffs(trails: Iterable[_Trail], meant: Callable[[_Wanted], str]) -> Iterator[_Passage]:
    for trail in trails:
        last_of_each_hop = {attempt.hop: attempt for attempt in trail.attempts}.values()
        for before, after in pairwise(last_of_each_hop):
            if trail.has_run(after):
                yield "handoff", before.skill_id, after.skill_id, after.status in _FAILED_ATTEMPTS
        if trail.attempts and trail.is_stranded and trail.execution.hop > trail.attempts[-1].hop:
            yield "handoff", trail.attempts[-1].skill_id, meant(trail.wanted), True


def _subtasks(by_id: Mapping[str, _Trail], meant: Callable[[_Wanted], str]) -> Iterator[_Passage]:
    for child in by_id.values():
        parent, flow = by_id.get(child.parent_task_id or ""), child.request.flow
        if parent is None or not (child.attempts or flow or child.is_stranded):
            continue
        to = flow or (child.attempts[0].skill_id if child.attempts else meant(child.request))
        has_failed = child.state in FAILURES or not (flow or child.attempts)
        if parent.request.flow:
            yield "step", parent.request.flow, to, has_failed
        elif earlier := [each for each in parent.attempts if each.started_at <= child.created_at]:
            yield "run" if flow else "delegation", earlier[-1].skill_id, to, has_failed


def _calls(calls: Sequence[Row], by_id: Mapping[str, _Trail]) -> Iterator[_Passage]:
    for task_id, skill_id, target_id, state in calls:
        if state == "refused":
            continue
        if skill_id:
            yield "call", skill_id, target_id, state in _FAILED_CALLS
        elif (task := by_id.get(task_id)) and task.request.flow:
            yield "step_call", task.request.flow, target_id, state in _FAILED_CALLS
