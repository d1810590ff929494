"""What an intent may decide: the skill when tags find nothing, and a tie when they find several.

It only narrows a demand to a skill. The demand is then placed like any other, which is why an
intent cannot get round a schema, a zone or a permission.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from random import Random

from msgspec.structs import replace

from agent_reach.protocol.tasks import MatchedBy, Reason
from agent_reach.server.config import Config
from agent_reach.server.placement_settings import IntentSettings
from agent_reach_router.placement.explain import DETAILS
from agent_reach_router.placement.fleet import Fleet
from agent_reach_router.placement.intent.index import Index, Ranking
from agent_reach_router.placement.intent.llm import Llm
from agent_reach_router.placement.member import Offer, Profile
from agent_reach_router.placement.place import Demand, place, ruled_out

_FEW = 5
# A skill is close to the best if it has this much of its score.
_CLOSE = 0.8
# Tags have vouched for the skills in a tie, so this much of the threshold is enough.
_TIE_DISCOUNT = 0.5
# For these reasons a skill is out of the running, as if it were not there. For any other, such as a
# payload that does not fit, it is still what was asked for, and a lesser match must not step in.
_OUT_OF_REACH = ("not_permitted", "wrong_zone", "rejected")


class Intents:
    def __init__(self, config: Config, fleet: Fleet) -> None:
        """It opens the matcher, so that a missing extra or model stops the start."""
        self._config = config
        self._fleet = fleet
        self._index = Index(config.current.router.intent)
        self._matching = asyncio.Lock()
        self._llm = Llm(config)
        self._random = Random()

    async def close(self) -> None:
        await self._llm.close()

    def has_say(self, demand: Demand) -> bool:
        if not demand.intent or self._settings.matcher == "none":
            return False
        if self._fleet.lookup(demand.tags, demand.skill_id):
            return len(self._tied(demand)) > 1
        # Tags whose last agent has only just left are waited for.
        return self._fleet.lost_at(demand.tags, demand.skill_id, self._grace_began_at) is None

    async def narrow(self, demand: Demand) -> Demand:
        """The demand for the skill that its intent asks for, or with the reasons for none."""
        settings = self._settings
        # A skill that may only be restarting keeps its tasks from the next best.
        lost = [offer for _, offer in self._fleet.losses(self._grace_began_at)]
        profiles = frozenset(self._fleet.profiles).union(offer.profile for offer in lost)
        ranking = await self._rank(settings, demand.intent or "", profiles)
        threshold = settings.threshold
        if threshold is None:
            threshold = self._index.matcher.threshold
        if self._fleet.lookup(demand.tags, demand.skill_id):
            return await self._break_tie(demand, ranking, threshold * _TIE_DISCOUNT)
        return await self._stand_in(demand, ranking, threshold, lost)

    async def _break_tie(self, demand: Demand, ranking: Ranking, threshold: float) -> Demand:
        """If the intent does not tell the skills apart, the tags stand."""
        tied = self._tied(demand)
        ranking = [each for each in ranking if each[0] in tied]
        anyhow = replace(demand, last_resort=True)
        usable = (each for each in ranking if self._can_place(_only(anyhow, [each])))
        rivals = list(islice(usable, _FEW))
        if len(rivals) < 2 or rivals[0][1] < threshold or rivals[0][1] == rivals[-1][1]:
            return demand
        return await self._pick(demand, _close_to(rivals[0][1], rivals), ranking) or demand

    async def _stand_in(
        self, demand: Demand, ranking: Ranking, threshold: float, lost: list[Offer]
    ) -> Demand:
        untagged, now = replace(demand, tags=()), time.monotonic()

        def obstacles(profile: Profile) -> Iterator[str | None]:
            offers = self._fleet.profiles.get(profile) or [o for o in lost if o.profile == profile]
            return (ruled_out(offer, demand, now) for offer in offers)

        reachable = (
            each
            for each in ranking
            if demand.skill_id in (None, each[0].skill_id)
            and any(code not in _OUT_OF_REACH for code in obstacles(each[0]))
        )
        nearest = list(islice(reachable, _FEW))
        if not nearest or nearest[0][1] < threshold:
            good = islice(takewhile(lambda each: each[1] >= threshold, ranking), _FEW)
            barred = [(each, next(obstacles(each[0]), None)) for each in good]
            return replace(demand, doubts=[*_out_of_reach(barred), *_too_low(nearest, threshold)])
        # With a threshold of 0, any skill is better than none.
        in_turn = _close_to(nearest[0][1], nearest) if threshold else chain(nearest, reachable)
        usable = (each for each in in_turn if self._can_place(_only(untagged, [each])))
        rivals = list(islice(usable, _FEW))
        if not rivals or rivals[0][1] < threshold:  # placing the best will say what is wrong
            return _only(untagged, nearest[:1], self._matched_by)
        rivals = _close_to(rivals[0][1], rivals)
        declined = "the language model found that none of the closest skills fits"
        doubts = [_reason("llm_declined", declined, *each) for each in rivals]
        return await self._pick(untagged, rivals, ranking) or replace(demand, doubts=doubts)

    async def _pick(self, demand: Demand, rivals: Ranking, ranking: Ranking) -> Demand | None:
        """Gives the best of the rivals, unless a language model is there to judge."""
        (best, score), matched_by, llm = rivals[0], self._matched_by, self._settings.llm
        if llm and demand.zone is None and any(p.skill_id != best.skill_id for p, _ in rivals):
            listed = sorted(rivals)  # so that their order is no hint, and the cache finds them
            number = await self._llm.pick(llm, demand.intent or "", [p for p, _ in listed])
            if number == 0:
                return None
            if number:
                (best, score), matched_by = listed[number - 1], "llm"
        # Other agents' versions of the skill, and its next release, share the work.
        kin = [each for each in _close_to(score, ranking) if each[0].skill_id == best.skill_id]
        return _only(demand, [(best, score), *kin], matched_by)

    async def _rank(
        self, settings: IntentSettings, text: str, profiles: frozenset[Profile]
    ) -> Ranking:
        async with self._matching:
            if self._index.kind != (settings.matcher, settings.model):
                self._index = await asyncio.to_thread(Index, settings)
            return await asyncio.to_thread(self._index.rank, text, profiles)

    def _tied(self, demand: Demand) -> set[Profile]:
        groups = self._fleet.lookup(demand.tags, demand.skill_id)
        fitting = (each for each in groups if each.input_schema.accepts(demand.payload))
        return {profile for group in fitting for profile in group.profiles}

    def _can_place(self, demand: Demand) -> bool:
        return place(self._fleet, demand, time.monotonic(), self._random) is not None

    @property
    def _settings(self) -> IntentSettings:
        return self._config.current.router.intent

    @property
    def _matched_by(self) -> MatchedBy:
        return "embedding" if self._index.kind[0] == "embedding" else "lexical"

    @property
    def _grace_began_at(self) -> float:
        return time.monotonic() - self._config.current.router.route_timeout_grace


def _only(demand: Demand, matches: Ranking, matched_by: MatchedBy = "lexical") -> Demand:
    best, score = matches[0]
    return replace(
        demand,
        skill_id=best.skill_id,
        matched_by=matched_by,
        profiles={profile for profile, _ in matches},
        score=round(score, 3),
    )


def _close_to(best: float, ranking: Ranking) -> Ranking:
    return list(takewhile(lambda each: each[1] >= _CLOSE * best, ranking))


def _too_low(nearest: Ranking, threshold: float) -> Iterator[Reason]:
    for profile, score in nearest:
        detail = f"the intent scores {score:.3f}, below the threshold of {threshold:g}"
        yield _reason("below_threshold", detail, profile, score)


def _out_of_reach(barred: Iterable[tuple[tuple[Profile, float], str | None]]) -> Iterator[Reason]:
    for match, code in barred:
        if code == "not_permitted":  # an intent must not be a way to list such skills
            yield Reason(code, "may_use does not allow a skill that matches the intent")
        elif code in _OUT_OF_REACH:
            yield _reason(code, DETAILS[code], *match)


def _reason(code: str, detail: str, profile: Profile, score: float) -> Reason:
    return Reason(code, detail, skill_id=profile.skill_id, score=round(score, 3))
