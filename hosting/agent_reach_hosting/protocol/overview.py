"""The whole at a glance, for operators."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from agent_reach.protocol.tasks import Error
from agent_reach_hosting.protocol.spending import BudgetStatus

FAILURES = "failed", "timed_out", "unrouted"  # the ends of a task that nobody chose
MINUTES = 60


class TargetStatus(Struct):
    target_id: str
    enabled: bool
    actions: list[str]
    fallback: str | None
    rate_limit: str | None
    max_connections: int
    max_queued: int
    # These two are of the router that answers: each has its own breakers and pools.
    breaker: Literal["none", "closed", "open", "half_open"]
    calls_in_flight: int
    # Of the latest calls that have tried it, on any router: how many, and how many it failed.
    recent_calls: int
    recent_errors: int
    recent_refusals: int = 0  # a 4xx that is about the request, and so no error
    is_failing: bool = False  # the latest of those calls was an error
    last_error: Error | None = None
    last_error_at: datetime | None = None
    # Of a target that serves models. Its requests count as usage, and not among the calls above.
    api: str | None = None
    models: list[str] | None = None


class Queue(Struct):
    """The tasks that wait for the same skill for the same reason."""

    wanted: str
    reason: str
    tasks: int
    last_error: Error | None = None  # of a skill that is failing


class Minute(Struct):
    """The tasks that ended in it, sub-tasks too, and how long they took from their start."""

    at: datetime
    ended: int
    failed: int
    queued: int  # at most, at one time
    median_ms: float | None
    p95_ms: float | None


class Expiring(Struct):
    """A hold on a task, or else on a call."""

    queue: str
    expires_at: datetime
    task_id: str | None
    call_id: str | None


class Summary(Struct):
    """Of all the routers on one journal."""

    minutes: list[Minute]  # the oldest first, and the last still under way
    queues: list[Queue]
    targets: list[TargetStatus]  # that are failing
    expiring: list[Expiring]
    dead_letters: int
    budgets: list[BudgetStatus]
    more_expiring: int = 0  # than are listed


EdgeKind = Literal["handoff", "delegation", "call", "run", "step", "step_call"]


class Edge(Struct):
    """From a skill, a handoff or a delegation goes to a skill, a call to a target and a run to a
    flow. From a flow, a step goes to a skill and a step_call to a target.
    """

    kind: EdgeKind
    source: str
    to: str
    count: int
    failed: int


class TrafficMap(Struct):
    """Who passes work to whom, drawn from the latest `tasks` tasks and `calls` calls."""

    tasks: int
    calls: int
    skills: dict[str, int]  # attempts at each
    flows: dict[str, int]  # runs of each
    edges: list[Edge]
    first_skills: list[str]  # those at which callers' tasks began
