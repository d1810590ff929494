"""Place one hop: tags, then schema, then version, then policy, then health.

The snapshot is always a little stale. Ranking by its score alone would send every hop to one
instance, so the hops that this router has in flight there count against it. In a large fleet only a
random sample is ranked, which is nearly as good and costs the same at any size. A task
with a policy or an affinity key has all of its candidates ranked.
"""

from collections.abc import Collection, Sequence
from itertools import chain
from random import Random
from typing import Any, NamedTuple

from msgspec import Struct

from agent_reach.protocol.tasks import MatchedBy, Reason
from agent_reach_hosting.settings import allows
from agent_reach_router.placement import versions
from agent_reach_router.placement.fleet import Fleet, Group
from agent_reach_router.placement.member import Offer, Profile
from agent_reach_router.placement.policies import Preference

_SAMPLE = 8
# An instance with this many of our hops, or a full one, ranks half a point lower.
_CROWDED = 16


class PlacementRequest(Struct, frozen=True):
    """What one hop needs."""

    tags: Sequence[str]
    skill_id: str | None
    payload: Any
    matched_by: MatchedBy
    zone: str | None = None
    may_use: tuple[str, ...] = ("*",)
    preference: Preference | None = None
    agent_id: str | None = None  # the only one that will do, since it waits for an answer
    intent: str | None = None  # None if the hop names a skill_id
    rejected_by: Collection[tuple[str, str]] = ()  # agent_id and skill_id
    tried: Collection[str] = ()  # instances that failed this hop; others go first
    stalled: Collection[str] = ()  # those of them that timed out
    # Whether ejected and stalled instances will do when there is no other.
    last_resort: bool = True
    depth: int = 0  # of its task in its tree
    identity_id: str | None = None  # whose task it is, where there are identities
    max_suspects: int | None = None  # on one instance, if this hop is one
    is_probe: bool = False  # it may go to a skill that is failing
    away_sec: float = 0.0  # for how long a skill that has left is still waited for
    suggested: bool = False  # by an agent that rejected the hop
    pins: versions.Pins | None = None  # None unless an agent with versions could be meant
    # Once the intent has been matched: the skill and its score, or the reasons why there is none.
    profiles: Collection[Profile] = ()
    score: float | None = None
    doubts: Sequence[Reason] = ()

    def means(self, offer: Offer) -> bool:
        """False if an intent has chosen another skill, or the hop is another agent's."""
        if self.agent_id not in (None, offer.agent_id):
            return False
        return not self.profiles or offer.profile in self.profiles

    def score_at(self, offer: Offer) -> float:
        return offer.member.score.health if self.score is None else self.score


class Placement(NamedTuple):
    offer: Offer
    # Empty if `offer` has room. Otherwise all the candidates, which are all busy.
    busy: Sequence[Offer] = ()


def place(fleet: Fleet, request: PlacementRequest, now: float, random: Random) -> Placement | None:
    groups = fleet.lookup(request.tags, request.skill_id)
    fitting = [group for group in groups if group.input_schema.accepts(request.payload)]
    if not fleet.releases.versioned or not any(group.release for group in fitting):
        return _best(fleet, fitting, request, now, random)

    def is_allowed(offer: Offer) -> bool:  # a version is kept, though a fallback may step in
        return ruled_out(offer, request, now) in (None, "ejected") and request.means(offer)

    chosen = versions.narrow(fleet, fitting, request.pins, is_allowed, now)
    placement = _best(fleet, chosen, request, now, random)
    if placement is None and request.preference and request.last_resort:
        return _best(fleet, fitting, request, now, random)  # its policy wants another version
    return placement


def _best(
    fleet: Fleet, fitting: list[Group], request: PlacementRequest, now: float, random: Random
) -> Placement | None:
    if request.preference:
        return _scan(fleet, fitting, request, now, random)
    nearest = [group.near for group in fitting if group.near] or [each.offers for each in fitting]
    for offer in sorted(_sample(nearest, random), key=_rank, reverse=True):
        doubtful = offer.is_doubtful(now) or offer.instance_id in request.tried
        if _has_room(offer, request, now) and not doubtful and not ruled_out(offer, request, now):
            return Placement(offer)
    return _scan(fleet, fitting, request, now, random)


def ruled_out(offer: Offer, request: PlacementRequest, now: float) -> str | None:
    """The policy step. Gives the code of the reason, if there is one."""
    instance, skill_id = offer.member.instance, offer.skill.skill_id
    if not allows(request.may_use, skill_id):
        return "not_permitted"
    if request.zone is not None and not offer.is_in(request.zone):
        return "wrong_zone"
    if instance.drained:
        return "drained"
    if request.rejected_by and (offer.agent_id, skill_id) in request.rejected_by:
        return "rejected"
    if not request.last_resort and (offer.is_doubtful(now) or offer.instance_id in request.stalled):
        return "ejected"
    if not request.means(offer):
        return "not_meant"
    return None


def last_seen_at(fleet: Fleet, request: PlacementRequest, since: float) -> float | None:
    """When the request's last offer left, if that was after `since`: it may only be restarting."""

    def counts(offer: Offer) -> bool:
        return request.means(offer) and offer.is_in(request.zone)

    groups = fleet.lookup(request.tags, request.skill_id)
    if any(counts(offer) for group in groups for offer in group.offers):
        return None
    return fleet.lost_at(request.tags, request.skill_id, since, counts)


def awaited_offer(
    fleet: Fleet, request: PlacementRequest, since: float, now: float
) -> Offer | None:
    """One that would take the hop, had it not left after `since`, or been drained."""

    def would_fit(offer: Offer) -> bool:
        is_allowed = ruled_out(offer, request, now) in (None, "drained", "ejected")
        is_refused = (offer.agent_id, offer.skill.skill_id) in request.rejected_by
        fits = is_allowed and request.means(offer) and not is_refused
        return fits and offer.input_schema.accepts(request.payload)

    groups = fleet.lookup(request.tags, request.skill_id)
    drained = (each for group in groups for each in group.offers if each.member.instance.drained)
    lost = (offer for _, offer in fleet.lost(request.tags, request.skill_id, since))
    return next(filter(would_fit, chain(drained, lost)), None)


def _has_room(offer: Offer, request: PlacementRequest, now: float) -> bool:
    if offer.health.is_failing and not request.is_probe:
        return False
    return offer.member.has_room(now, request.depth, request.identity_id, request.max_suspects)


def _scan(
    fleet: Fleet, fitting: list[Group], request: PlacementRequest, now: float, random: Random
) -> Placement | None:
    """Look at every offer. It is better to wait for a good one than to take a doubtful one."""

    def reluctance(offer: Offer) -> tuple[bool, ...]:
        member, is_failing = offer.member, offer.health.is_failing
        if is_failing:  # then its instances are all alike, and one line waits for them
            return member.is_out(now), True
        is_tried = offer.instance_id in request.tried
        return (
            member.is_out(now),
            False,
            now < member.ejected_until,
            not fleet.is_near(offer),
            is_tried,
        )

    offers = (offer for group in fitting for offer in group.offers)
    allowed = _rotated([each for each in offers if not ruled_out(each, request, now)], random)
    allowed.sort(key=_rank, reverse=True)
    if allowed and request.preference:
        allowed = request.preference.order(allowed)
    if not allowed:
        return None
    tiers = list(map(reluctance, allowed))
    least = min(tiers)
    best = [offer for tier, offer in zip(tiers, allowed, strict=True) if tier == least]
    free = next((offer for offer in best if _has_room(offer, request, now)), None)
    return Placement(free) if free else Placement(best[0], best)


def _sample(groups: list[list[Offer]], random: Random) -> list[Offer]:
    """In a random order, so that equals take turns."""
    if len(groups) > _SAMPLE:
        groups = random.choices(groups, list(map(len, groups)), k=_SAMPLE)
        return [random.choice(offers) for offers in groups]
    sample: list[Offer] = []
    for offers in groups:
        if len(offers) <= _SAMPLE:
            sample += offers
        else:  # a run from a random start, wrapping round; their order is that of a hash table
            start = int(random.random() * len(offers))
            sample += (offers[start : start + _SAMPLE] + offers[:_SAMPLE])[:_SAMPLE]
    return _rotated(sample, random)


def _rotated(offers: list[Offer], random: Random) -> list[Offer]:
    start = int(random.random() * len(offers))
    return offers[start:] + offers[:start]


def _rank(offer: Offer) -> tuple[float, float]:
    member = offer.member
    if member.dial_fault:
        return member.score.health - 2, member.score.success_rate
    if not member.in_flight:
        return member.score
    crowded = min(member.instance.manifest.runtime.max_concurrency, _CROWDED)
    return member.score.health - 0.5 * member.in_flight / crowded, member.score.success_rate
