"""An error that ends a wait says how to find the work again.

The SDK makes up an id so that its own repeats are safe. If the error did not carry that id, the
caller's repeat would get a new one, and the work would be done twice.
"""

from types import TracebackType

import msgspec

from agent_reach.protocol.errors import AgentReachError


class RejoinHint:
    """A context manager. `how` may name `{task_id!r}` and `{request_id!r}`."""

    __slots__ = ("_how", "_request_id", "_task_id")

    def __init__(self, how: str, task_id: str | None, request_id: str | None = None) -> None:
        self._how, self._task_id, self._request_id = how, task_id, request_id

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if not isinstance(error, Exception):
            return
        how = self._how.format(task_id=self._task_id, request_id=self._request_id)
        advice = f"if it was accepted it goes on, so to rejoin it, {how}"
        if isinstance(error, msgspec.DecodeError):
            unreadable = AgentReachError("bad_reply", f"the reply cannot be read: {error}")
            raise self._marked(unreadable, advice) from None
        if isinstance(error, AgentReachError):
            self._marked(error, advice)
        else:  # a listener's own
            error.add_note(advice)

    def _marked(self, error: AgentReachError, advice: str) -> AgentReachError:
        if error.task_id is None and error.request_id is None:
            error.task_id, error.request_id = self._task_id, self._request_id
            if not _is_refusal(error):
                error.detail += f"; {advice}"
        return error


def _is_refusal(error: AgentReachError) -> bool:
    """Whether an earlier try would have met the same. A token may have been revoked since."""
    is_about_target = error.code in ("unknown_target", "unknown_action", "target_not_allowed")
    return (
        is_about_target or error.code == "unknown_file" or error.status in (400, 409, 413, 422, 429)
    )
