"""What an intent may decide: the skill when tags find nothing, and a tie when they find several.

It only narrows a request to a skill. The request is then placed like any other, which is why an
intent cannot get round a schema, a zone or a permission.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from random import Random

from msgspec.structs import replace

from agent_reach.protocol.tasks import MatchedBy, Reason
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings.placement import IntentSettings
from agent_reach_router.placement.explain import DETAILS
from agent_reach_router.placement.fleet import Fleet
from agent_reach_router.placement.intent.index import Index, Match
from agent_reach_router.placement.intent.llm import Complete, Llm
from agent_reach_router.placement.member import Offer, Profile
from agent_reach_router.placement.place import PlacementRequest, last_seen_at, place, ruled_out

_FEW = 5
# A skill is close to the best if it has this much of its score.
_CLOSE = 0.8
# Tags have vouched for the skills in a tie, so this much of the user's threshold is enough, or this
# much of the default, whose only aim is to keep strays out.
_TIE_SHARE, _TIE_SHARE_OF_DEFAULT = 1 / 2, 1 / 3
# For these reasons a skill is out of the running, as if it were not there. For any other, such as a
# payload that does not fit, it is still what was asked for, and a lesser match must not step in.
_OUT_OF_REACH = ("not_permitted", "wrong_zone", "rejected")


class Intents:
    def __init__(self, config: Config, fleet: Fleet, complete: Complete) -> None:
        self.waiting = 0  # requests that are being narrowed
        self._config = config
        self._fleet = fleet
        self._index = Index(self._settings)
        self._llm = Llm(config, complete)
        self._random = Random()

    async def close(self) -> None:
        await self._llm.close()

    def applies_to(self, request: PlacementRequest) -> bool:
        if not request.intent or self._settings.matcher == "none":
            return False
        if self._fleet.lookup(request.tags):
            return len(self._tied(request)) > 1
        # Tags whose last agent has only just left are waited for.
        return self._fleet.lost_at(request.tags, None, time.monotonic() - request.away_sec) is None

    async def narrow(self, request: PlacementRequest) -> PlacementRequest:
        """The request for the skill that its intent asks for, or with the reasons for none."""
        self.waiting += 1
        try:
            return self._in_every_version(await self._narrow(request))
        finally:
            self.waiting -= 1

    async def _narrow(self, request: PlacementRequest) -> PlacementRequest:
        # A skill that may only be restarting keeps its tasks from the next best.
        lost: dict[Profile, list[Offer]] = defaultdict(list)
        for _, offer in self._fleet.losses(time.monotonic() - request.away_sec):
            lost[offer.profile].append(offer)
        profiles = frozenset(self._fleet.profiles).union(lost)
        ranking, threshold = await self._index.rank(request.intent or "", profiles, self._settings)
        if self._fleet.lookup(request.tags):
            share = _TIE_SHARE_OF_DEFAULT if self._settings.threshold is None else _TIE_SHARE
            return await self._break_tie(request, ranking, threshold * share)
        return await self._replace_tags(request, ranking, threshold, lost)

    def _in_every_version(self, request: PlacementRequest) -> PlacementRequest:
        """An intent chooses a skill. How well each version words it must not override shares."""
        if not request.profiles or not self._fleet.releases.versioned:
            return request
        groups = self._fleet.lookup(request.tags, request.skill_id)
        contested = [(each.release.agent_id, each.profiles) for each in groups if each.release]
        meant = {agent_id for agent_id, own in contested if not own.isdisjoint(request.profiles)}
        others = (own for agent_id, own in contested if agent_id in meant)
        return replace(request, profiles=set(request.profiles).union(*others))

    async def _break_tie(
        self, request: PlacementRequest, ranking: Iterator[Match], threshold: float
    ) -> PlacementRequest:
        """If the intent does not tell the skills apart, the tags stand."""
        tied = self._tied(request)
        contenders = (each for each in ranking if each.profile in tied)
        rivals = self._placeable(replace(request, last_resort=True), contenders)
        if not rivals or rivals[0].score < threshold:
            return request
        picked = await self._pick(request, _close_to_best(rivals))
        is_drawn = rivals[0].score == rivals[-1].score
        return picked if picked and (picked.matched_by == "llm" or not is_drawn) else request

    async def _replace_tags(
        self,
        request: PlacementRequest,
        ranking: Iterator[Match],
        threshold: float,
        lost: dict[Profile, list[Offer]],
    ) -> PlacementRequest:
        untagged, now = replace(request, tags=()), time.monotonic()

        def barrier(match: Match) -> str | None:
            code: str | None = "gone"
            for offer in chain(self._fleet.profiles.get(match.profile, ()), lost[match.profile]):
                if (code := ruled_out(offer, request, now)) not in _OUT_OF_REACH:
                    return None
            return code

        if request.skill_id:  # a person has approved it
            ranking = (each for each in ranking if each.profile.skill_id == request.skill_id)
        best = list(islice(ranking, _FEW))
        within_reach = (each for each in chain(best, ranking) if not barrier(each))
        nearest = list(islice(within_reach, _FEW))
        if not nearest or nearest[0].score < threshold:
            barred = [(each, barrier(each)) for each in best if each.score >= threshold]
            return replace(request, doubts=[*_out_of_reach(barred), *_too_low(nearest, threshold)])
        top = _only(untagged, nearest[:1], self._matched_by)
        contenders: Iterable[Match] = _close_to_best(nearest)
        if last_seen_at(self._fleet, top, time.monotonic() - request.away_sec) is not None:
            # It may be restarting, so only another version of it steps in.
            contenders = (each for each in contenders if each.profile.skill_id == top.skill_id)
        elif not threshold:  # any skill is better than none
            contenders = chain(nearest, within_reach)
        rivals = self._placeable(untagged, contenders)
        if not rivals or rivals[0].score < threshold:
            return top  # placing it will show what is wrong
        rivals = _close_to_best(rivals)
        return await self._pick(untagged, rivals) or replace(request, doubts=_declined(rivals))

    async def _pick(self, request: PlacementRequest, close: list[Match]) -> PlacementRequest | None:
        """The best of the close matches, unless a language model is there to judge."""
        best, matched_by, llm = close[0], self._matched_by, self._settings.llm
        if llm and request.zone is None and not all(_are_same_skill(best, each) for each in close):
            listed = sorted(close)  # by name, so that their order is no hint
            number = await self._llm.pick(llm, request.intent or "", [e.profile for e in listed])
            if number == 0:
                return None
            if number:
                best, matched_by = listed[number - 1], "llm"
        # A policy or a retry may also use another agent's version of the skill.
        namesakes = [each for each in close if each.profile.skill_id == best.profile.skill_id]
        if not request.preference and not request.tried:
            namesakes = [each for each in namesakes if _are_same_skill(best, each)]
        return _only(request, [best, *namesakes], matched_by)

    def _tied(self, request: PlacementRequest) -> set[Profile]:
        groups = self._fleet.lookup(request.tags, request.skill_id)
        fitting = (each for each in groups if each.input_schema.accepts(request.payload))
        return {profile for group in fitting for profile in group.profiles}

    def _placeable(self, request: PlacementRequest, matches: Iterable[Match]) -> list[Match]:
        """The first few."""
        fleet, now = self._fleet, time.monotonic()
        found = (m for m in matches if place(fleet, _only(request, [m]), now, self._random))
        return list(islice(found, _FEW))

    @property
    def _settings(self) -> IntentSettings:
        return self._config.current.router.intent

    @property
    def _matched_by(self) -> MatchedBy:
        return "embedding" if self._settings.matcher == "embedding" else "lexical"


def _only(
    request: PlacementRequest, matches: list[Match], matched_by: MatchedBy | None = None
) -> PlacementRequest:
    return replace(
        request,
        skill_id=matches[0].profile.skill_id,
        matched_by=matched_by or request.matched_by,
        profiles={each.profile for each in matches},
        score=round(matches[0].score, 3),
    )


def _close_to_best(matches: list[Match]) -> list[Match]:
    return list(takewhile(lambda each: each.score >= _CLOSE * matches[0].score, matches))


def _are_same_skill(one: Match, other: Match) -> bool:
    """The same skill under other tags, as when two agents offer it."""
    return replace(one.profile, tags=other.profile.tags) == other.profile


def _too_low(nearest: list[Match], threshold: float) -> Iterator[Reason]:
    for match in nearest:
        detail = f"the intent scores {match.score:.3f}, below the threshold of {threshold:.3f}"
        yield _reason("below_threshold", detail, match)


def _out_of_reach(barred: list[tuple[Match, str | None]]) -> Iterator[Reason]:
    for match, code in barred:
        if code == "not_permitted":  # an intent must not be a way to list such skills
            yield Reason(code, "may_use does not allow a skill that matches the intent")
        elif code in DETAILS:
            yield _reason(code, DETAILS[code], match)


def _declined(rivals: list[Match]) -> list[Reason]:
    detail = "the language model chose none of the closest skills"
    return [_reason("llm_declined", detail, each) for each in rivals]


def _reason(code: str, detail: str, match: Match) -> Reason:
    return Reason(code, detail, skill_id=match.profile.skill_id, score=round(match.score, 3))
