"""What an agent tells the registry."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType

from agent_reach.protocol.names import YEAR_SEC, Id, Name, Seconds, Tags, fold_tag

JsonSchema = dict[str, Any] | bool
# True in an output schema whose skill may hand off, so that a task's result may be another's.
HANDS_OFF = "x-handoff"
# A manifest arrives with whole schemas. The registry and the routers keep their digests instead.
S = TypeVar("S")

Transport = Literal["http", "link", "connect", "a2a", "mcp"]
Version = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+-]*$(?!\n)", max_length=64)]
Count = Annotated[int, Meta(ge=0, le=2**53)]


class Skill(Struct, Generic[S], frozen=True, forbid_unknown_fields=True):
    skill_id: Name
    input_schema: S
    output_schema: S
    description: str = ""
    tags: Tags = []
    examples: list[str] = []
    avg_duration_sec: Annotated[float, Meta(ge=0, le=1e7)] | None = None
    timeout_sec: Seconds | None = None
    cost: Annotated[float, Meta(ge=0)] | None = None
    at_most_once: bool = False
    approval_required: bool = False
    suspend_after_sec: Annotated[float, Meta(ge=0, le=YEAR_SEC)] | UnsetType = UNSET


class Runtime(Struct, frozen=True, forbid_unknown_fields=True):
    endpoint: Annotated[str, Meta(max_length=2048)] = ""  # none with `connect`
    transport: Transport = "http"
    instance_id: Id | None = None
    heartbeat_interval_sec: Seconds | None = None
    max_concurrency: Annotated[int, Meta(ge=1, le=1_000_000)] = 256
    zone: Name | None = None
    auth_token: Annotated[str, Meta(pattern=r"^[!-~]+$(?!\n)", max_length=4096)] | None = None

    @property
    def is_external(self) -> bool:
        """Routers reach such an agent as their own settings say. Its `endpoint` is only shown."""
        return self.transport in ("a2a", "mcp")

    @property
    def dials_in(self) -> bool:
        return self.transport == "connect"


class Manifest(Struct, Generic[S], frozen=True, forbid_unknown_fields=True):
    agent_id: Name
    runtime: Runtime
    skills: list[Skill[S]] = []
    display_name: Annotated[str, Meta(max_length=256)] | None = None
    tags: Tags = []
    version: Version | UnsetType = UNSET
    # It takes no new hops. It stays listed so that any router can collect those that it has.
    stopping: bool | UnsetType = UNSET

    def tags_of(self, skill: Skill[S]) -> frozenset[str]:
        return frozenset(map(fold_tag, (*self.tags, *skill.tags, skill.skill_id)))


class Registration(Struct):
    agent_id: str
    instance_id: str
    ttl_sec: float


class Heartbeat(Struct):
    agent_id: str
    timestamp: float  # the sender's clock, which is shown and never trusted
    load_level: Annotated[float, Meta(ge=0, le=1)]


class Report(Struct):
    """An instance's own account of its work since the last report. It is shown, not scored."""

    running_hops: Count = 0
    avg_duration_ms: Annotated[dict[Name, float], Meta(max_length=1000)] = {}  # by skill_id
    recent_outcomes: Annotated[dict[Name, Count], Meta(max_length=16)] = {}  # by status


def default_heartbeat_sec(ttl_sec: float) -> float:
    return min(5.0, ttl_sec / 3)
