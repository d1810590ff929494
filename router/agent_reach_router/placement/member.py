"""An instance as this router knows it: the registry's word, and its own experience."""

from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import asdict

from agent_reach.protocol.manifest import Skill
from agent_reach.protocol.names import fold_tag
from agent_reach.protocol.snapshot import Instance, Score
from agent_reach.protocol.tasks import Candidate
from agent_reach.server.schemas import Schema

_FAILURES_TO_EJECT = 5
_FIRST_EJECTION_SEC = 0.5
_LONGEST_EJECTION_SEC = 30.0
_FIRST_BUSY_SEC = 0.05
_LONGEST_BUSY_SEC = 2.0
_LONGEST_RETRY_AFTER_SEC = 60.0


@dataclass(slots=True, eq=False)
class Member:
    instance: Instance
    offers: dict[str, "Offer"] = field(default_factory=dict)  # by skill_id
    score: Score = field(default_factory=Score)
    in_flight: int = 0  # this router's hops there
    ejected_until: float = 0.0
    busy_until: float = 0.0
    _failures: int = 0  # in a row
    _ejection_sec: float = 0.0  # 0 unless it has been ejected and has not succeeded since
    _pause_ends_at: float = 0.0  # as `ejected_until`, but a probe does not move it
    _busy_sec: float = 0.0

    def has_room(self, now: float) -> bool:
        limit = self.instance.manifest.runtime.max_concurrency
        return self.in_flight < limit and now >= self.busy_until

    def dispatched(self, now: float) -> None:
        """The first hop after an ejection is a probe; the next waits a little for its outcome."""
        self.in_flight += 1
        if self._ejection_sec and now >= self.ejected_until:
            self.ejected_until = now + _FIRST_EJECTION_SEC

    def answered(self) -> None:
        self._failures = 0
        self._ejection_sec = self.ejected_until = self._busy_sec = 0.0

    def failed(self, now: float, *, unreachable: bool) -> None:
        self._failures += 1
        if not unreachable and self._failures < _FAILURES_TO_EJECT:
            return
        # Hops that fail together lengthen the pause once, not once each.
        if not self._ejection_sec or now >= self._pause_ends_at:
            doubled = max(2 * self._ejection_sec, _FIRST_EJECTION_SEC)
            self._ejection_sec = min(doubled, _LONGEST_EJECTION_SEC)
            self.ejected_until = self._pause_ends_at = now + self._ejection_sec

    def was_busy(self, now: float, retry_after_sec: float | None) -> None:
        if now >= self.busy_until:
            self._busy_sec = min(max(2 * self._busy_sec, _FIRST_BUSY_SEC), _LONGEST_BUSY_SEC)
        asked = min(retry_after_sec or 0, _LONGEST_RETRY_AFTER_SEC)
        self.busy_until = max(self.busy_until, now + max(self._busy_sec, asked))


class Profile(Struct, frozen=True, order=True, cache_hash=True):
    """What a skill says of itself. To an intent, offers with the same profile are one skill."""

    skill_id: str
    description: str
    examples: tuple[str, ...]
    tags: tuple[str, ...]  # but for the skill_id


@dataclass(slots=True, eq=False)
class Offer:
    """One skill on one instance."""

    member: Member
    agent_id: str
    instance_id: str
    skill: Skill[str]
    tags: frozenset[str]
    input_schema: Schema
    output_schema: Schema
    profile: Profile = field(init=False)
    _candidate: Candidate | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        skill = self.skill
        tags = tuple(sorted(self.tags - {fold_tag(skill.skill_id)}))
        self.profile = Profile(skill.skill_id, skill.description, tuple(skill.examples), tags)

    def is_in(self, zone: str | None) -> bool:
        return zone in (None, self.member.instance.manifest.runtime.zone)

    @property
    def candidate(self) -> Candidate:
        """As callers and policies see it."""
        shown, score, instance = self._candidate, self.member.score, self.member.instance
        if shown is None or (shown.health_score, shown.history_success_rate) != score:
            skill = asdict(self.skill) | {
                "input_schema": self.input_schema.document,
                "output_schema": self.output_schema.document,
            }
            where = instance.region, instance.manifest.runtime.zone
            shown = Candidate(self.agent_id, self.instance_id, skill, *score, *where)
            self._candidate = shown
        return shown
