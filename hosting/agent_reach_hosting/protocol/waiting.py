"""What a task waits for, in the words that the pages and the command line both use."""

from agent_reach.protocol.tasks import TaskRecord, Waiting, has_ended

RETURNED = "The handler has returned. The task stays open until what it left pending has ended."

_AWAITED = {
    "start_at": "its start time",
    "earlier_turn": "an earlier turn of its session",
    "timer": "the end of a sleep",
}
_WHEN_DUE = {"start_at": "starts", "timer": "wakes", "signal": "gives up"}


def has_returned(task: TaskRecord) -> bool:
    """Its last handler is done, but had been told that a held call was on its way."""
    return not has_ended(task) and [each.status for each in task.attempts[-1:]] == ["done"]


def awaited(wait: Waiting) -> str:
    """To follow "waiting for"."""
    if wait.reason == "signal":
        return f"the signal {wait.wanted}"
    return _AWAITED.get(wait.reason, wait.wanted)


def when_due(wait: Waiting) -> str:
    """What the task does at `until`."""
    return _WHEN_DUE.get(wait.reason, "is tried again")
