"""One action on many tasks or calls, as a job that outlives its request and its router."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from agent_reach.protocol.names import Id, Tags
from agent_reach.protocol.search import CallSearch, TaskSearch

TaskAction = Literal["retry", "cancel", "route_again"]
CallAction = Literal["retry", "discard"]
Outcome = Literal["pending", "done", "skipped"]
# The first is a dry run's.
JobState = Literal["counted", "running", "stopping", "stopped", "done"]


class Bulk(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    dry_run: bool = False  # only count
    job_id: Id | None = None  # sent again, it joins that job
    at_most: Annotated[int, Meta(ge=0)] | None = None  # if more would be acted on, none is
    note: Annotated[str, Meta(max_length=1024)] = ""  # for operators


class TaskBulk(Bulk, kw_only=True):
    action: TaskAction
    filter: TaskSearch
    tags: Tags = []  # for `route_again`, in place of those that each task asked for


class CallBulk(Bulk, kw_only=True):
    action: CallAction
    filter: CallSearch


class BulkJob(Struct, kw_only=True):
    """`matched` is `done`, `pending` and all that are `skipped`, together."""

    job_id: str | None  # None for a dry run
    kind: Literal["tasks", "calls"]
    action: str
    state: JobState
    identity_id: str
    started_by: str
    created_at: datetime  # nothing that was made later is a part of it
    finished_at: datetime | None = None
    stopped_by: str | None = None
    matched: int
    done: int = 0
    pending: int
    skipped: dict[str, int] = {}  # by the reason, which is an error's code
    results: dict[str, int] | UnsetType = UNSET  # of the calls that were retried, by `result`


class BulkItem(Struct, frozen=True):
    id: str  # of the task or the call
    outcome: Outcome
    reason: str | None = None  # why it was skipped
    retried_as: str | None = None
    # The state in which a retry left its call, or `refused` if the target answered so.
    result: str | UnsetType = UNSET
