"""How a skill is doing on all its instances together, as this router has seen it.

When a model provider is down, every instance fails every task within milliseconds, and a queue of
thousands would spend its attempts in seconds. So while a skill is failing its queue waits, and
single tasks probe it: a circuit breaker whose probes are real work.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from agent_reach.protocol.tasks import Error

# Fewer failing tasks than this say more about those tasks than about the skill.
_SEVERAL_TASKS = 3
# In a large fleet, this many instances stand for all.
_ENOUGH_INSTANCES = 8
_FIRST_PAUSE_SEC, _LONGEST_PAUSE_SEC = 0.025, 1.0
_PAUSE_SEC_PER_WAITER = 0.0005
# A good payload may stand among many bad ones, so each should get a try well within its deadline.
_SWEEP_SEC, _SHORTEST_SWEEP_PAUSE_SEC = 150, 0.1
# A probe that is still running holds the next one up for no longer than this.
_SLOW_PROBE_SEC = 5


@dataclass(slots=True, eq=False, weakref_slot=True)
class SkillHealth:
    """`now` is monotonic."""

    skill_id: str
    is_failing: bool = False  # so its queue waits
    # On one of the instances that it now fails on. New ones may have brought a bug.
    has_worked: bool = False
    was_looked_up: bool = False  # in the journal, for whether it has worked
    last_error: Error | None = None
    probes: int = 0  # since it began to fail
    next_probe_at: float = 0.0
    # These count from the first failure that no hop begun since has disproved. Hops from before an
    # outage go on succeeding well into it. A task is forgotten when it ends.
    _failing_since: float = math.inf
    _is_failing_everywhere: bool = False
    _failing_tasks: set[str] = field(default_factory=set)
    _failing_instances: set[str] = field(default_factory=set)
    _mean_sec: float = 0.0
    _deviation_sec: float = 0.0
    _pause_sec: float = 0.0

    @property
    def is_in_outage(self) -> bool:
        """Then a failure is not the task's fault. A skill that has never worked may have a bug."""
        return self.has_worked and self._is_widespread

    @property
    def time_needed_sec(self) -> float:
        """What nearly all its hops need, reckoned as TCP does a round trip. 0 if it is unknown."""
        return 1.2 * self._mean_sec + 3 * self._deviation_sec

    @property
    def _is_widespread(self) -> bool:
        return self._is_failing_everywhere and len(self._failing_tasks) >= _SEVERAL_TASKS

    def succeeded(self, took_sec: float, now: float) -> None:
        self._mean_sec = self._mean_sec or took_sec
        self._observe(took_sec)
        self.is_failing = False  # the next failure will say whether it was too soon
        if now - took_sec >= self._failing_since:
            self.probes, self._pause_sec = 0, 0.0
            self._failing_since, self._is_failing_everywhere = math.inf, False
            self.has_worked = self.was_looked_up = False
            self._failing_tasks.clear()
            self._failing_instances.clear()

    def was_cut_off(self, after_sec: float) -> None:
        """That hop needed at least so long."""
        if after_sec > self._mean_sec:
            self._observe(after_sec)

    def _observe(self, took_sec: float) -> None:
        self._deviation_sec += (abs(took_sec - self._mean_sec) - self._deviation_sec) / 8
        self._mean_sec += (took_sec - self._mean_sec) / 8

    def failed(
        self,
        task_id: str,
        instance_id: str,
        error: Error,
        usable: Iterable[str],
        now: float,
        *,
        has_worked: bool,
    ) -> None:
        """`usable` are the instances that could have taken the hop."""
        self.has_worked |= has_worked
        self.last_error, self._failing_since = error, min(self._failing_since, now)
        self._failing_tasks.add(task_id)
        if len(self._failing_instances) < _ENOUGH_INSTANCES:
            self._failing_instances.add(instance_id)
        self._is_failing_everywhere |= len(self._failing_instances) == _ENOUGH_INSTANCES or all(
            each in self._failing_instances for each in usable
        )
        self.is_failing = self._is_widespread
        self.next_probe_at = min(self.next_probe_at, now + self._pause_sec)

    def forget(self, task_id: str) -> None:
        self._failing_tasks.discard(task_id)
        if self.is_failing and not self._is_widespread:
            self.is_failing, self.probes, self._pause_sec = False, 0, 0.0

    def probed(self, waiting: int, untried: int, now: float) -> None:
        """Probes of a skill that has never worked cost attempts. They are quick while few tasks
        wait, so that a plain bug soon reaches its callers.
        """
        self.probes += 1
        doubled = max(2 * self._pause_sec, _FIRST_PAUSE_SEC)
        longest_sec = math.inf if self.has_worked else waiting * _PAUSE_SEC_PER_WAITER
        sweep_sec = max(_SWEEP_SEC / max(untried, 1), _SHORTEST_SWEEP_PAUSE_SEC)
        self._pause_sec = min(doubled, longest_sec, sweep_sec, _LONGEST_PAUSE_SEC)
        self.next_probe_at = now + _SLOW_PROBE_SEC
