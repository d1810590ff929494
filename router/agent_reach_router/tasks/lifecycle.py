"""Every move that a task can make. The code and the docs' diagram both follow this table."""

from typing import Literal

from agent_reach.protocol.errors import Conflict
from agent_reach.protocol.tasks import HoldKind, State

Move = Literal[
    "dispatch",
    "wait",
    "sleep",
    "wake",
    "ask_input",
    "succeed",
    "fail",
    "find_nobody",
    "ask_approval",
    "approve",
    "carry_on",
    "deny",
    "ask_person",
    "route_again",
    "pause",
    "resume",
    "cancel",
    "time_out",
]

_LIVE: set[State] = {"queued", "running", "waiting"}
_HELD: set[State] = {"awaiting_approval", "awaiting_input", "needs_human", "paused"}
_OPEN = _LIVE | _HELD

# A task starts as `queued`. No move starts from a final state.
MOVES: dict[Move, tuple[set[State], State]] = {
    "dispatch": (_LIVE, "running"),
    "wait": (_LIVE, "queued"),
    "sleep": (_LIVE, "waiting"),  # for its start, a signal or a time
    "wake": ({"waiting"}, "running"),
    "ask_input": (_LIVE, "awaiting_input"),
    "succeed": ({"running", "waiting", "needs_human"}, "succeeded"),
    "fail": ({*_LIVE, "needs_human"}, "failed"),
    "find_nobody": (_LIVE, "unrouted"),
    "ask_approval": (_LIVE, "awaiting_approval"),
    "approve": ({"awaiting_approval"}, "queued"),
    "carry_on": (_HELD, "running"),  # after a hold on a call, or on a part of a flow
    "deny": ({"awaiting_approval", "running", "waiting"}, "denied"),  # a flow is undone first
    "ask_person": (_LIVE, "needs_human"),
    "route_again": ({"needs_human"}, "queued"),
    "pause": (_LIVE, "paused"),
    "resume": ({"paused"}, "queued"),
    "cancel": (_OPEN, "cancelled"),
    "time_out": (_OPEN, "timed_out"),
}

_HOLD_MOVES: dict[HoldKind, Move] = {"human": "ask_person", "input": "ask_input", "pause": "pause"}


def move_for(hold: HoldKind) -> Move:
    return _HOLD_MOVES.get(hold, "ask_approval")


def after(state: State, move: Move) -> State:
    sources, target = MOVES[move]
    if state not in sources:
        raise Conflict("wrong_state", f"cannot {move.replace('_', ' ')} a task that is {state}")
    return target
