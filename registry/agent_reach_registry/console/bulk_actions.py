"""The bulk actions, and why they skip a record, in the pages' words."""

from collections.abc import Collection
from typing import NamedTuple, get_args

from agent_reach.protocol.calls import DEAD_LETTERS
from agent_reach.protocol.tasks import FINAL, State
from agent_reach_registry.console.filters import Kind


class BulkAction(NamedTuple):
    name: str
    verb: str
    participle: str
    usual_states: list[str]  # for a filter that names none
    other_states: list[str]  # that it fits too
    effect: str
    is_destructive: bool = False


_OPEN: list[str] = [each for each in get_args(State) if each not in FINAL]
_ACTIONS = {
    "tasks": [
        BulkAction(
            "retry",
            "Retry",
            "retried",
            ["failed", "timed_out", "unrouted"],
            ["cancelled", "denied"],
            "Each gets a new task, which goes on from the hop that failed.",
        ),
        BulkAction(
            "route_again",
            "Route again",
            "routed again",
            ["needs_human"],
            [],
            "Each is offered to the agents again. If none takes it, it returns to the Inbox.",
        ),
        BulkAction(
            "cancel",
            "Cancel",
            "cancelled",
            _OPEN,
            [],
            "Each is cancelled with its sub-tasks, and a flow undoes its steps.",
            is_destructive=True,
        ),
    ],
    "calls": [
        BulkAction(
            "retry",
            "Retry",
            "sent again",
            sorted(DEAD_LETTERS),
            [],
            "They are sent one at a time, the oldest first.",
        ),
        BulkAction(
            "discard",
            "Discard",
            "discarded",
            sorted(DEAD_LETTERS),
            [],
            "They are given up for good, and can never be sent.",
            is_destructive=True,
        ),
    ],
}
ACTIONS = {kind: {each.name: each for each in listed} for kind, listed in _ACTIONS.items()}

RESULTS = {
    "delivered": "delivered",
    "awaiting_approval": "held in the Inbox, not sent",
    "failed": "failed again",
    "unknown": "outcome unknown",
    "refused": "refused",
    "degraded": "given the default result",
    "running": "still under way",
}

_SKIPS = {
    "task_cancelled": "Its task was cancelled. If it is still wanted, retry it on its own page.",
    "task_denied": "Its task was denied. If it is still wanted, retry it on its own page.",
    "task_succeeded": "Its task has since succeeded, perhaps by doing something else in its place.",
    "outcome_unknown": "It may have arrived. Find out, then decide on its own page.",
    "already_retried": "It has a retry. If that has failed too, retry that one.",
    "is_subtask": "A sub-task is retried with its root task.",
    "undoing": "It undoes a step of a flow, and would leave that half done.",
    "held_below": "It is one of its sub-tasks that waits for a person.",
    "wrong_state": "The action does not fit its state.",
    "changed": "Someone acted on it after this began.",
    "hold_over": "Someone decided on it after this began, or its hold expired.",
    "no_match": "No agent has its tags.",
    "no_tags": "It asked for no tags, and none were given.",
    "is_call": "It waits for a decision about a call.",
    "not_found": "It is no longer on record.",
    "erased": "It has been erased.",
}


def offered_for(kind: Kind, states: Collection[str]) -> list[BulkAction]:
    """Those that could do something to a list with only these states, or with any."""
    return [
        each
        for each in ACTIONS[kind].values()
        if not states or {*states} & {*each.usual_states, *each.other_states}
    ]


def why_skipped(code: str) -> str:
    return _SKIPS.get(code, f"It was refused, with the code {code}.")
