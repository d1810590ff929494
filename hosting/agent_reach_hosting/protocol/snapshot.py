"""What registries and routers tell each other."""

from datetime import datetime
from typing import Annotated, Literal, NamedTuple

from msgspec import UNSET, Meta, Struct, UnsetType

from agent_reach.protocol.manifest import Count, JsonSchema, Manifest, Report, Runtime
from agent_reach.protocol.names import Id, Name
from agent_reach_hosting.protocol.versions import Shares

MAX_MESSAGE = 500
MAX_WARNINGS = 50
MAX_FAULTS = 1000  # in one router's report
MAX_CODE = 128
REACH_REPORT_SEC = 2
ProbeMessage = Annotated[str, Meta(max_length=MAX_MESSAGE)]
GoneReason = Literal["left", "replaced", "expired", "revoked", "peer_lost"]


class Instance(Struct, frozen=True):
    instance_id: str
    manifest: Manifest[str]
    region: str
    drained: bool = False

    @property
    def place(self) -> tuple[str, str, str]:
        """A new instance in the same place replaces the last. Regions may reuse addresses."""
        where = self.manifest.runtime.endpoint or self.instance_id
        return self.region, self.manifest.agent_id, where


class Score(NamedTuple):
    health: float = 1.0
    success_rate: float = 1.0


class DrainFlag(NamedTuple):
    """Of two from two registries, the later wins."""

    at: float  # Unix seconds
    drained: bool


class Split(NamedTuple):
    """An agent's traffic shares. Of two from two registries, the later wins."""

    at: float  # Unix seconds
    shares: Shares  # empty once they have been cleared


class LastError(Struct, frozen=True):
    """Without the error's detail, which may quote a payload: nothing erases a registry's copy."""

    code: Annotated[str, Meta(max_length=MAX_CODE)]
    at: Annotated[datetime, Meta(tz=True)]
    task_id: Annotated[str, Meta(max_length=256)] | None


class Condition(Struct, frozen=True, omit_defaults=True):
    """What is amiss with an instance, as the registry that holds its lease knows."""

    is_late: bool = False
    is_failing: bool = False
    last_error: LastError | None = None


class Delta(Struct):
    """The changes up to `version`. With `full`, they start from nothing: a snapshot."""

    epoch: str  # new at each start of a registry; versions compare only within one
    version: int
    full: bool
    ttl_sec: float
    instances: list[Instance] = []
    # By digest, for each schema that `instances` names. JSON text, so that numbers stay exact.
    schemas: dict[str, str] = {}
    scores: dict[str, Score] = {}
    removed: list[str] = []
    region: str | None = None  # the registry's
    drain_flags: dict[str, DrainFlag] = {}  # all of them, and for peers only
    sign_outs: dict[str, int] = {}  # the same: when each ended page session began, by its id
    splits: dict[str, Split] | UnsetType = UNSET  # all of them by agent_id, if any has changed
    conditions: dict[str, Condition] | UnsetType = (
        UNSET  # for peers: of all that are late or failing
    )
    gone: dict[str, GoneReason] | UnsetType = UNSET  # for peers: why each was removed


class Outcomes(Struct):
    """How one instance's attempts went, as one router saw them since its last batch."""

    succeeded: Count = 0
    failed: Count = 0
    # Over the successes, the sum of how far each fell short of its declared speed, from 0 to 1.
    slowness: Annotated[float, Meta(ge=0)] = 0.0
    last_error: LastError | UnsetType = UNSET


class ReachReport(Struct):
    """All the instances of its region that one router cannot reach now, each with the reason."""

    router_id: Id
    region: Annotated[str, Meta(max_length=256)] | None
    faults: Annotated[dict[str, ProbeMessage], Meta(max_length=MAX_FAULTS)]


class ProbeReport(Report):
    """The report of an external agent, which a router makes for it."""

    fault: ProbeMessage | None = None  # why it is down
    warnings: Annotated[list[ProbeMessage], Meta(max_length=MAX_WARNINGS)] = []


class Probe(Struct):
    """One router's report on an external agent. It stands in for a heartbeat."""

    prober_id: Id
    agent_id: Name
    report: ProbeReport | None  # None: the router's settings no longer name the agent
    manifest: Manifest[JsonSchema] | None = None  # None: the one that it sent before


def address_of(runtime: Runtime) -> str:
    """For people to read. A query may hold a secret."""
    return runtime.endpoint.partition("?")[0]


def digests_of(instance: Instance) -> list[str]:
    skills = instance.manifest.skills
    return [digest for skill in skills for digest in (skill.input_schema, skill.output_schema)]


def check_schemas(instances: list[Instance], schemas: dict[str, str]) -> None:
    for instance in instances:
        if not all(digest in schemas for digest in digests_of(instance)):
            raise ValueError(f"a schema of the instance {instance.instance_id!r} is missing")
