"""Step 4: what follows a request. Retry, then fallback, default result, dead letter.

Once a request that changes something may have been applied, only success at the same target, or a
person, can settle the call. No later error shows that the earlier request did nothing, and a
fallback does not know the first target's Idempotency-Key.
"""

from random import Random

from msgspec import UNSET
from msgspec.structs import replace

from agent_reach.protocol.calls import CallAttempt, Result
from agent_reach.protocol.effects import Effect, is_redirect
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Error
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings.targets import Retry
from agent_reach_router.gateway.execution import Outcome
from agent_reach_router.gateway.stored_call import StoredCall

# A dead letter can be enqueued any number of times, and its record must not grow without bound.
MAX_HISTORY = 100


def is_failure(outcome: Outcome) -> bool:
    """As the circuit breaker counts. A target that refuses, or asks for a pause, is working."""
    return outcome.effect in ("not_applied", "perhaps_applied") and outcome.status != 429


def settle(
    call: StoredCall, outcome: Outcome, settings: Settings, now: float, random: Random
) -> None:
    record, delivery, error = call.record, call.delivery, outcome.error
    _add_attempt(call, outcome, now)
    if outcome.effect == "applied" or (outcome.effect == "refused" and not call.is_in_doubt):
        record.effect, record.served_by = outcome.effect, call.target_id
        return call.end("delivered", error, now)
    if outcome.effect == "perhaps_applied" and not delivery.is_read:
        record.effect = "perhaps_applied"

    target = settings.targets_by_id.get(call.target_id)
    if target and _may_help_to_retry(call, outcome) and delivery.tries < target.retry.max_attempts:
        pause_sec = backoff_sec(target.retry, delivery.tries, random)
        delivery.not_before = now + max(pause_sec, outcome.retry_after_sec or 0)
        if delivery.not_before <= delivery.retry_until:
            return None
    if call.is_in_doubt:
        return call.end("unknown", _why_unknown(call, outcome), now)
    if target and target.fallback:
        delivery.target_id, delivery.tries, delivery.not_before = target.fallback, 0, 0.0
        return None
    record.effect = "not_applied"
    own = settings.targets_by_id.get(record.target_id)
    if own and own.default_result is not UNSET:
        record.result = Result(None, own.default_result)
        return call.end("degraded", error, now)
    return call.end("failed", error, now)


def give_up(call: StoredCall, effect: Effect, error: Error, now: float) -> None:
    """End a call that cannot be carried on. `effect` is that of its latest request."""
    has_acted = effect in ("applied", "perhaps_applied") and not call.delivery.is_read
    record = call.record
    record.effect = "perhaps_applied" if has_acted or call.is_in_doubt else "not_applied"
    _add_attempt(call, Outcome(effect, error, was_tried=effect != "not_applied"), now)
    call.end("unknown" if call.is_in_doubt else "failed", error, now)


def backoff_sec(retry: Retry, tries: int, random: Random) -> float:
    """Doubling, and jittered upwards so that callers who failed together do not return together."""
    return float(retry.backoff_ms / 1000 * 2 ** (tries - 1) * random.uniform(1, 1.5))


def _may_help_to_retry(call: StoredCall, outcome: Outcome) -> bool:
    if outcome.effect == "not_applied":
        return outcome.was_tried
    if not call.delivery.safe_to_repeat:
        return False
    if outcome.effect == "refused":  # the answer to a key whose first request is still running
        return outcome.status == 409
    is_too_large = outcome.error is not None and outcome.error.code == "reply_too_large"
    return not is_too_large and not is_redirect(outcome.status or 0)


def _add_attempt(call: StoredCall, outcome: Outcome, now: float) -> None:
    record, delivery = call.record, call.delivery
    began, delivery.sending_since = delivery.sending_since or now, None
    took_ms = round(max(now - began, 0) * 1000, 3)
    attempt = CallAttempt(
        call.target_id, moment(began), took_ms, outcome.status, outcome.error, outcome.effect
    )
    if outcome.effect == "not_applied" and outcome.retry_after_sec is not None:
        attempt = replace(attempt, retry_after_sec=outcome.retry_after_sec)
    record.attempts = [*record.attempts[1 - MAX_HISTORY :], attempt]
    record.result = outcome.result
    if outcome.was_tried:
        record.attempt_count += 1
        delivery.tries += 1


def _why_unknown(call: StoredCall, outcome: Outcome) -> Error:
    answered = f"{call.target_id} answered HTTP {outcome.status}"
    error = outcome.error or Error("target_refused", answered)
    if outcome.effect == "perhaps_applied":
        return error
    return Error(error.code, f"{error.detail}, and an earlier request may have been applied")
