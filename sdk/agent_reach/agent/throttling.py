"""Telling a provider's "not now" from a bug, by the exception that its client library raises.

The libraries share no base class, but nearly all keep the HTTP status under one of a few names.
"""

from agent_reach.net.http import retry_after_sec
from agent_reach.protocol.calls import CallError
from agent_reach.protocol.effects import THROTTLED

_STATUS_NAMES = "status_code", "status", "code"
_MAX_CAUSES = 5
_LONGEST_SEC = 60.0


def requested_delay_sec(error: BaseException | None, causes: int = _MAX_CAUSES) -> float | None:
    """None unless the error, or its cause, says to come back later. 0 if it names no time."""
    if error is None or not causes:
        return None
    if isinstance(error, BaseExceptionGroup):
        pauses = [requested_delay_sec(each, causes - 1) for each in error.exceptions]
        return None if None in pauses else max(each or 0.0 for each in pauses)
    if isinstance(error, CallError):
        is_throttled = error.call.was_throttled if error.call else error.status == 429
        asked_sec = error.call.attempts[-1].retry_after_sec if error.call and is_throttled else 0
        return min(asked_sec or 0.0, _LONGEST_SEC) if is_throttled and error.may_pass else None
    for holder in (error, getattr(error, "response", None)):
        statuses = (getattr(holder, name, None) for name in _STATUS_NAMES)
        if next((each for each in statuses if isinstance(each, int)), None) in THROTTLED:
            return min(_retry_after_sec(error) or 0.0, _LONGEST_SEC)
    return requested_delay_sec(error.__cause__, causes - 1)


def _retry_after_sec(error: BaseException) -> float | None:
    for holder in (error, getattr(error, "response", None)):
        if headers := getattr(holder, "headers", None):
            return retry_after_sec(str(headers.get("Retry-After") or headers.get("retry-after")))
    return None
