"""The health score: a weighted sum of four parts, each from 0 to 1.

Each part has one source, so no two mechanisms overwrite each other: routers report success and
speed, the agent reports load, and the registry's clock gives freshness.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agent_reach_hosting.protocol.snapshot import LastError, Outcomes, Score
from agent_reach_hosting.settings import HealthWeights

_HALF_LIFE_SEC = 30
# Every instance is credited with this many good attempts. So a new one starts healthy, and one
# that gets no traffic drifts back to healthy as its real attempts fade.
_PRIOR_SUCCESSES = 3
# However busy an instance was, its past weighs no more than this many attempts.
_MAX_WEIGHT = 100
_WORTH_PUBLISHING = 0.02
# The score forgets quickly, so that work comes back. A person needs a longer memory.
_FAILURES_KEPT_SEC, _LATEST_ATTEMPTS = 1800, 20
_FAILING_SHARE, _FAILING_AT_LEAST = 0.25, 2.5

TREND_SAMPLES = 60
_NO_SAMPLE = 255


@dataclass(slots=True)
class OutcomeStats:
    succeeded: float = 0.0
    failed: float = 0.0
    slowness: float = 0.0  # at most `succeeded`
    as_of: float = 0.0

    def add(self, outcomes: Outcomes, now: float) -> None:
        kept = self._fade(now)
        succeeded = self.succeeded * kept + outcomes.succeeded
        failed = self.failed * kept + outcomes.failed
        slowness = self.slowness * kept + min(outcomes.slowness, outcomes.succeeded)
        scale = _MAX_WEIGHT / max(succeeded + failed, _MAX_WEIGHT)
        self.succeeded, self.failed = succeeded * scale, failed * scale
        self.slowness, self.as_of = slowness * scale, now

    def success_and_speed(self, now: float) -> tuple[float, float]:
        kept = self._fade(now)
        good = self.succeeded * kept + _PRIOR_SUCCESSES
        return good / (good + self.failed * kept), 1 - self.slowness * kept / good

    def _fade(self, now: float) -> float:
        return float(0.5 ** ((now - self.as_of) / _HALF_LIFE_SEC))


@dataclass(slots=True)
class Failures:
    """Among the latest twenty attempts.

    A report does not say in what order its attempts ended, so they share its failures evenly.
    """

    latest: bytes = b""  # how much of a failure each was, in percent, the oldest first
    failed_at: float = 0.0
    last_error: LastError | None = None

    def add(self, outcomes: Outcomes, now: float) -> None:
        if now - self.failed_at >= _FAILURES_KEPT_SEC:
            self.forgive()
        if attempts := outcomes.succeeded + outcomes.failed:
            share = bytes([round(100 * outcomes.failed / attempts)])
            self.latest = (self.latest + share * min(attempts, _LATEST_ATTEMPTS))[
                -_LATEST_ATTEMPTS:
            ]
        if outcomes.failed:
            self.failed_at = now
        if (error := outcomes.last_error) and error.at >= (self.last_error or error).at:
            self.last_error = error

    def is_failing(self, now: float) -> bool:
        enough = max(_FAILING_AT_LEAST, _FAILING_SHARE * len(self.latest))
        return now - self.failed_at < _FAILURES_KEPT_SEC and sum(self.latest) / 100 >= enough

    def forgive(self) -> None:
        self.latest = b""


class Health(NamedTuple):
    success: float
    load: float  # spare capacity
    speed: float
    freshness: float

    def score(self, weights: HealthWeights) -> Score:
        total = (
            weights.success * self.success
            + weights.load * self.load
            + weights.speed * self.speed
            + weights.freshness * self.freshness
        )
        return Score(round(total, 3), round(self.success, 3))


def is_worth_publishing(published: Score, score: Score) -> bool:
    """Routers hear of a score when it has moved enough to matter, or is perfect again."""
    if score == published:
        return False
    moved = max(
        abs(score.health - published.health), abs(score.success_rate - published.success_rate)
    )
    return moved >= _WORTH_PUBLISHING or score == Score()


def with_sample(trend: bytes, score: Score) -> bytes:
    """A trend is the latest scores, oldest first, in percent: one byte each."""
    return trend[1 - TREND_SAMPLES :] + bytes([round(score.health * 100)])


def mean_trend(trends: Sequence[bytes]) -> list[float]:
    """The mean at each sampling, over the instances that were there by then."""
    longest, means = max(map(len, trends), default=0), []
    table = b"".join(trend.rjust(longest, bytes([_NO_SAMPLE])) for trend in trends)
    for sampling in range(longest):
        present = table[sampling::longest].replace(bytes([_NO_SAMPLE]), b"")
        means.append(sum(present) / len(present) / 100)
    return means
