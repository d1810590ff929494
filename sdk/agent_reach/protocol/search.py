"""Finding tasks and calls. A filter is a listing's query, and also what a bulk action takes."""

from datetime import datetime
from typing import Annotated, Generic, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType

from agent_reach.protocol.calls import CallState
from agent_reach.protocol.names import Id, Page
from agent_reach.protocol.tasks import State

T = TypeVar("T")

Moment = Annotated[datetime, Meta(tz=True)]


class Search(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A record must pass every filter that is given."""

    q: Annotated[str, Meta(max_length=512)] | None = None  # words, or the start of an id
    id: Annotated[list[Id], Meta(max_length=1000)] | None = None  # any of these
    root_task_id: str | None = None
    cause: Annotated[str, Meta(pattern=r"^[0-9a-f]{16}$(?!\n)")] | None = None
    since: Moment | None = None
    until: Moment | None = None  # created before this


class TaskSearch(Search, kw_only=True):
    state: list[State] | State = []  # any of these
    agent_id: str | None = None
    tag: Annotated[list[str], Meta(max_length=64)] | str = []
    parent_task_id: str | None = None
    schedule_id: str | None = None
    label: Annotated[list[str], Meta(max_length=16)] | str = []  # each as key:value
    on_behalf_of: str | None = None
    session_id: str | None = None
    session_of: str | None = None  # a task's id: the turns of the very session that it is in
    identity_id: str | None = None


class CallSearch(Search, kw_only=True):
    state: list[CallState] | CallState = []  # any of these
    identity_id: str | None = None
    target_id: str | None = None
    action: str | None = None
    task_id: str | None = None


class TwoWayPage(Page[T], Generic[T]):
    previous: str | UnsetType = UNSET  # the cursor of the page of newer records, if there are any


class Cause(Struct, frozen=True):
    """Failures in one place, with one code, whose details differ only in numbers and values."""

    cause: str
    count: int
    where: str  # the flow, the skill or the tags; or the target and the action
    code: str
    pattern: str  # the detail, with … for what may differ
    first_at: datetime
    last_at: datetime
    example_id: str  # of the newest
    filter: dict[str, str | list[str]]  # lists them all


class Causes(Struct, frozen=True):
    items: list[Cause]  # the largest first
    total: int  # failures that were looked at, the newest first
    is_complete: bool  # there are no older ones
