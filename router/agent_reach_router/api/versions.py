"""An agent's versions side by side: how each is doing, and the open work that keeps each."""

import statistics
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from msgspec import Struct

from agent_reach.protocol import codec
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import FINAL
from agent_reach.protocol.usage import Usage
from agent_reach_hosting.exchange import Limit, Query
from agent_reach_hosting.protocol.versions import (
    UNVERSIONED,
    Comparison,
    Performance,
    PinnedSession,
    PinnedTask,
    VersionReport,
)
from agent_reach_router.journal import agent_tasks, task_reads, usage
from agent_reach_router.journal.script import MAX_BATCH, Script
from agent_reach_router.journal.task_reads import TaskFilter
from agent_reach_router.operations import pins
from agent_reach_router.tasks.store import agent_label

_SAMPLE = 2 * MAX_BATCH
_SESSIONS_SEC = 86400
_SUCCEEDED, _FAILED = ("done", "handoff"), ("failed", "timed_out")
_DEFERRALS = "unreachable", "retry_later"


class VersionQuery(Query):
    limit: Limit = 10  # of each version's open tasks, and of its sessions


class _Error(Struct):
    code: str


class _Attempt(Struct):
    hop: int
    agent_id: str
    status: str
    started_at: datetime
    error: _Error | None = None
    duration_ms: float | None = None
    counts: bool = True
    version: str | None = None

    @property
    def has_verdict(self) -> bool:
        """One that never arrived, or that asked to be run later, says nothing of the code."""
        is_deferred = not self.counts and self.error and self.error.code in _DEFERRALS
        return self.status in (*_SUCCEEDED, *_FAILED) and not is_deferred

    def is_excused_by(self, last: "_Attempt") -> bool:
        """It cost nothing, as in a provider's outage, and the same code then did the hop."""
        is_crash = self.error is not None and self.error.code == "connection_lost"
        is_made_good = last.status in _SUCCEEDED and last.version == self.version
        return self.status in _FAILED and not self.counts and not is_crash and is_made_good


class _Request(Struct):
    session_id: str | None = None


class _Task(Struct):
    """What is needed of a TaskRecord. Payloads and outputs are not decoded."""

    task_id: str
    state: str
    created_at: datetime
    request: _Request
    attempts: list[_Attempt]


def compare(agent_id: str, query: VersionQuery, live: Collection[str]) -> Script[Comparison]:
    """All versions are judged on the same stretch of traffic, so that an outage hits them alike."""
    label = agent_label(agent_id)
    latest, _ = yield from task_reads.page(TaskFilter(labels=[label]), _SAMPLE)
    tasks, used, nested = [], dict[str, usage.TaskUsage](), set[str]()
    for start in range(0, len(latest), MAX_BATCH):
        batch = latest[start : start + MAX_BATCH]
        tasks += yield from _read(batch)
        used |= yield from usage.of_tasks(batch)
        nested |= yield from agent_tasks.nested(batch, label)
    usages = {key: it.usage for key, it in used.items()}
    performances = _performances(agent_id, tasks, usages, nested)
    open_tasks, reports = (yield from pins.count_open(agent_id, label)), []
    limit, since = min(query.limit, MAX_BATCH), time.time() - _SESSIONS_SEC
    for version in sorted({*live, *performances, *open_tasks}):
        oldest = []
        if version in open_tasks:
            oldest = yield from pins.oldest_open(agent_id, label, version, limit)
        sessions, turn_ids = yield from pins.sessions_since(agent_id, version, since, limit)
        turns = (yield from _read(turn_ids)) if turn_ids else []
        reports.append(
            VersionReport(
                version,
                performances.get(version, Performance()),
                open_tasks.get(version, 0),
                [PinnedTask(task_id, state, moment(at)) for task_id, state, at in oldest],
                sessions,
                [
                    PinnedSession(it.request.session_id or "", it.task_id, it.created_at)
                    for it in turns
                ],
            )
        )
    return Comparison(agent_id, len(tasks), reports)


def _read(task_ids: list[str]) -> Script[list[_Task]]:
    rows = yield from task_reads.records(task_ids, whole=False)
    return [codec.from_json(stored, _Task) for stored, _ in rows]


def _performances(
    agent_id: str, tasks: Sequence[_Task], used: Mapping[str, Usage], nested: Collection[str]
) -> dict[str, Performance]:
    """What the `nested` tasks have used is part of what one above them has."""
    attempts = defaultdict[str, list[_Attempt]](list)
    usages = defaultdict[str, list[Usage]](list)
    for task in tasks:
        # A retry's record begins with the hops of the task that it retries.
        own = [
            each
            for each in task.attempts
            if each.agent_id == agent_id and each.has_verdict and each.started_at >= task.created_at
        ]
        last_of_hop = {each.hop: each for each in own}
        for attempt in own:
            if not attempt.is_excused_by(last_of_hop[attempt.hop]):
                attempts[attempt.version or UNVERSIONED].append(attempt)
        is_of_one_version = len({each.version for each in own}) == 1
        if task.state in FINAL and is_of_one_version and task.task_id not in nested:
            usages[own[0].version or UNVERSIONED].append(used.get(task.task_id, Usage()))
    return {version: _performance(own, usages[version]) for version, own in attempts.items()}


def _performance(attempts: Sequence[_Attempt], usages: Sequence[Usage]) -> Performance:
    times = sorted(each.duration_ms or 0 for each in attempts if each.status in _SUCCEEDED)
    found = Performance(len(attempts), round(len(times) / len(attempts), 4))
    if times:
        found.median_ms = round(statistics.median(times), 3)
        found.p95_ms = times[-1 - len(times) // 20]
    if usages:
        tokens = statistics.fmean(each.input_tokens + each.output_tokens for each in usages)
        found.tokens_per_task = round(tokens, 1)
        if all(each.cost is not None for each in usages):
            found.cost_per_task = round(statistics.fmean(each.cost or 0 for each in usages), 10)
    return found
