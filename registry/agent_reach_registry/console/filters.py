"""The filters of the lists of tasks and calls, as an address holds them. No I/O."""

from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar, Literal, get_args

from msgspec.structs import asdict

from agent_reach.protocol.calls import CallState
from agent_reach.protocol.errors import InvalidRequest, invalid_field
from agent_reach.protocol.tasks import State
from agent_reach_hosting.exchange import Query

Kind = Literal["tasks", "calls"]

PERIODS = {"15m": "15 minutes", "1h": "hour", "24h": "24 hours", "7d": "7 days"}
LABELS = {
    "q": "Search",
    "state": "State",
    "since": "From",
    "until": "Before",
    "on_behalf_of": "End user",
    "label": "Label",
    "session_id": "Session",
    "agent_id": "Agent",
    "tag": "Tag",
    "target_id": "Target",
    "action": "Action",
    "task_id": "Task id",
    "identity_id": "Caller",
    "root_task_id": "Tree of the task",
    "parent_task_id": "Parent task",
    "schedule_id": "Schedule",
    "cause": "Cause",
    "id": "Id",
}

_PERIOD_MINUTES = {"15m": 15, "1h": 60, "24h": 1440, "7d": 10080}
_NO_FILTERS = "view", "cursor"
_IN_PLAIN_VIEW = "q", "state", "last"
_TROUBLE = "failed", "timed_out", "unrouted", "unknown", "refused", "needs_human"


class ListQuery(Query, kw_only=True):
    kind: ClassVar[Kind]
    states: ClassVar[tuple[str, ...]]
    offered: ClassVar[tuple[str, ...]]  # the others have a field only while they are in use

    q: str | None = None
    id: list[str] = []
    last: Literal["15m", "1h", "24h", "7d"] | None = None
    since: str | None = None
    until: str | None = None
    identity_id: str | None = None
    root_task_id: str | None = None
    cause: str | None = None
    view: Literal["causes"] | None = None
    cursor: str | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {
            name: value for name, value in asdict(self).items() if value and name not in _NO_FILTERS
        }

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return [(name, each) for name, value in self.given.items() for each in _each_of(value)]

    @property
    def uses_folded_fields(self) -> bool:
        return any(name not in _IN_PLAIN_VIEW for name in self.given)

    @property
    def text_fields(self) -> list[tuple[str, str]]:
        """Each name with its value, which may be empty."""
        given = self.given
        in_use = (each for each in given if each not in (*_IN_PLAIN_VIEW, "since", "until"))
        names = dict.fromkeys([*self.offered, *in_use])
        return [(name, each) for name in names for each in _each_of(given.get(name, ""))]

    def for_input(self, name: str) -> str:
        """`since` or `until`, as a browser's field for a date and a time takes it."""
        try:
            moment = _moment(name, self.given.get(name, ""))
        except InvalidRequest:  # the page says what is wrong with it
            return ""
        return moment.replace(tzinfo=None).isoformat(timespec="seconds").removesuffix(":00")

    def search(self, now: datetime) -> dict[str, Any]:
        """As the router takes it."""
        found = self.given
        times = {name: _moment(name, found[name]) for name in ("since", "until") if name in found}
        if len(times) == 2 and times["since"] >= times["until"]:
            raise invalid_field("/until", "the range must end after it begins")
        if period := found.pop("last", None):
            start = now - timedelta(minutes=_PERIOD_MINUTES[period])
            times["since"] = max(times.get("since", start), start)
        return found | {name: moment.isoformat() for name, moment in times.items()}


def _trouble_first(states: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*(each for each in _TROUBLE if each in states), *states]))


class TasksQuery(ListQuery, kw_only=True):
    kind = "tasks"
    states = _trouble_first(get_args(State))
    offered = (
        "on_behalf_of",
        "label",
        "session_id",
        "agent_id",
        "tag",
        "identity_id",
        "root_task_id",
    )

    state: list[State] = []
    agent_id: str | None = None
    tag: list[str] = []
    parent_task_id: str | None = None
    schedule_id: str | None = None
    label: list[str] = []
    on_behalf_of: str | None = None
    session_id: str | None = None


class CallsQuery(ListQuery, kw_only=True):
    kind = "calls"
    states = _trouble_first(get_args(CallState))
    offered = ("target_id", "action", "identity_id", "task_id", "root_task_id")

    state: list[CallState] = []
    target_id: str | None = None
    action: str | None = None
    task_id: str | None = None


def _each_of(value: list[str] | str) -> list[str]:
    return value if isinstance(value, list) else [value]


def _moment(name: str, text: str) -> datetime:
    """In UTC, which is also what a time without an offset is taken for."""
    try:
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise invalid_field(f"/{name}", "is no date and time like 2026-03-31T14:30") from None
