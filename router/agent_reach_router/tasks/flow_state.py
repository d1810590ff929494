"""What the journal holds of a flow's run, beyond its record. The rules for it are in `flows`."""

from typing import Any

from msgspec import UNSET, Struct

from agent_reach.protocol.tasks import Error
from agent_reach_hosting.settings.flows import Flow
from agent_reach_router.tasks.lifecycle import Move


class Ending(Struct, frozen=True):
    """How the run will end, once its steps are wound up."""

    move: Move
    error: Error


class Question(Struct, frozen=True):
    reason: str
    pending: dict[str, Any]


class Answer(Struct, frozen=True, omit_defaults=True):
    """A person's: it was done, with this `output`; try these `tags`; or give it up."""

    output: Any = UNSET
    tags: list[str] | None = None
    error: Error | None = None


class Undo(Struct, frozen=True):
    step_id: str
    items: list[int]  # those that took effect; [0] for a step without for_each


class FlowState(Struct, omit_defaults=True):
    definition: Flow
    # Goes into the ids of its sub-tasks and its retry, so that nobody can take one first.
    nonce: str
    earlier_nonces: list[str] = []  # of the runs that this one retries, the latest first
    approved: list[str] = []  # steps
    shown_under: dict[str, str] = {}  # for those with a call: the digest of its rules, as shown
    to_undo: list[Undo] = []  # in the order in which the steps finished
    ending: Ending | None = None
    # Both by the name of a piece of work. A hold of the state `needs_human` is about `asking`.
    questions: dict[str, Question] = {}
    answers: dict[str, Answer] = {}
    asking: str | None = None
    # How often a step has been undone before a retry. Its work must then count as new.
    rounds: dict[str, int] = {}
