"""Step 4, compensation: what follows an attempt. Retry, then fallback, default, dead letter.

All of those are ruled out when an unsafe request may have arrived. The honest state is then
`unknown`, and a person decides.
"""

from random import Random

from msgspec import UNSET

from agent_reach.protocol.calls import CallAttempt, Result
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Error
from agent_reach.server.settings import Settings
from agent_reach.server.settings.targets import Retry
from agent_reach_router.gateway.call import Call
from agent_reach_router.gateway.execution import NoReply, Outcome, Reply

# A proxy in front of the target gave up on it, which says nothing about what the target did.
_LOST_STATUSES = (502, 504)
# A dead letter can be sent off any number of times, and its record must not grow without bound.
MAX_HISTORY = 100


def is_failure(outcome: Outcome) -> bool:
    """As the circuit breaker counts: a 4xx comes from a target that works."""
    return isinstance(outcome, NoReply) or (outcome.result.status or 0) >= 500


def settle(call: Call, outcome: Outcome, settings: Settings, now: float, random: Random) -> None:
    record, progress = call.record, call.progress
    target = settings.targets_by_id.get(call.target_id)
    retry = target.retry if target else Retry(max_attempts=1)
    result = outcome.result if isinstance(outcome, Reply) else None
    status = result.status if result else None
    error = _error_of(outcome, call.target_id, retry)
    fate = (
        outcome.fate
        if isinstance(outcome, NoReply)
        else "lost"
        if status in _LOST_STATUSES
        else None
    )

    began, progress.sending_since = progress.sending_since or now, None
    took_ms = round(max(now - began, 0) * 1000, 3)
    attempt = CallAttempt(call.target_id, moment(began), took_ms, status, error)
    record.attempts = [*record.attempts[1 - MAX_HISTORY :], attempt]
    record.result = result
    if fate != "withheld":
        record.attempt_count += 1
        progress.tries += 1

    if error is None:
        record.served_by = call.target_id
        return call.end("delivered", None, now)
    if fate == "lost" and not progress.safe_to_repeat:
        return call.end("unknown", error, now)
    is_transient = fate in ("unsent", "lost") or status in retry.statuses
    if is_transient and error.code != "reply_too_large" and progress.tries < retry.max_attempts:
        asked_sec = outcome.retry_after_sec if isinstance(outcome, Reply) else None
        progress.not_before = now + max(backoff_sec(retry, progress.tries, random), asked_sec or 0)
        if progress.not_before <= progress.retry_until:
            return None
    if target and target.fallback:
        progress.target_id, progress.tries, progress.not_before = target.fallback, 0, 0.0
        return None
    own = settings.targets_by_id.get(record.target_id)
    if own and own.default_result is not UNSET:
        record.result = Result(None, own.default_result)
        return call.end("degraded", error, now)
    return call.end("failed", error, now)


def backoff_sec(retry: Retry, tries: int, random: Random) -> float:
    """Doubling, and jittered upwards so that callers who failed together do not return together."""
    return float(retry.backoff_ms / 1000 * 2 ** (tries - 1) * random.uniform(1, 1.5))


def _error_of(outcome: Outcome, target_id: str, retry: Retry) -> Error | None:
    if isinstance(outcome, NoReply):
        return outcome.error
    status = outcome.result.status or 0
    if status >= 500 or status in retry.statuses:
        return Error("target_error", f"{target_id} answered HTTP {status}")
    return None
