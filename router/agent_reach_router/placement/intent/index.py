"""A matcher, kept fitted to the fleet's skills, on a thread of its own.

It is fitted when an intent finds that the skills have changed, not when they change, so a fleet
that is only ever asked by tags pays nothing.
"""

import asyncio
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

from agent_reach.protocol.errors import AgentReachError, missing_extra
from agent_reach_hosting.settings.placement import IntentSettings
from agent_reach_router.placement.intent.lexical import Lexical
from agent_reach_router.placement.intent.threshold import Scores
from agent_reach_router.placement.member import Profile

MAX_TEXT_CHARS = 1000
_MAX_EXAMPLES = 100


class Match(NamedTuple):
    profile: Profile
    score: float


class MatcherFailed(AgentReachError):
    def __init__(self, detail: str) -> None:
        super().__init__("matcher_failed", detail)


class Matcher(Protocol):
    def fit(self, skills: Sequence[Sequence[str]]) -> None:
        """There is at least one skill, given as its names and then what it says of itself."""

    def scores(self, text: str) -> Scores: ...


class Index:
    def __init__(self, settings: IntentSettings) -> None:
        """It opens the matcher at once, so that a missing extra or model stops the start."""
        self._thread = ThreadPoolExecutor(1, "agent-reach intent")
        self._fitted: frozenset[Profile] = frozenset()
        self._profiles: list[Profile] = []  # the same, in the matcher's order
        self._open(settings)

    async def rank(
        self, text: str, profiles: frozenset[Profile], settings: IntentSettings
    ) -> tuple[Iterator[Match], float]:
        """All of the profiles, best first, and the threshold in force."""
        if not profiles:
            return iter(()), 0
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._rank, text, profiles, settings)

    def _rank(
        self, text: str, profiles: frozenset[Profile], settings: IntentSettings
    ) -> tuple[Iterator[Match], float]:
        if self._opened != (settings.matcher, settings.model):
            self._open(settings)
        if profiles != self._fitted:
            # Sorted, so that all routers break ties alike.
            self._fitted, self._profiles = frozenset(), sorted(profiles)
            self._matcher.fit(list(map(_texts, self._profiles)))
        self._fitted = profiles
        known = self._profiles
        scores, default = self._matcher.scores(text[:MAX_TEXT_CHARS])
        order = sorted(range(len(known)), key=scores.__getitem__, reverse=True)
        threshold = default if settings.threshold is None else settings.threshold
        return (Match(known[number], scores[number]) for number in order), threshold

    def _open(self, settings: IntentSettings) -> None:
        self._matcher = _embedding(settings.model) if settings.matcher == "embedding" else Lexical()
        self._opened = settings.matcher, settings.model
        self._fitted = frozenset()


def _embedding(model: str) -> Matcher:
    try:
        from agent_reach_router.placement.intent.embedding import Embedding
        from agent_reach_router.placement.intent.encoder import Encoder
    except ImportError:
        raise MatcherFailed(f"router.intent.matcher: {missing_extra('semantic')}") from None
    try:
        return Embedding(Encoder(model))
    except Exception as error:  # the three libraries' errors have no other root
        raise MatcherFailed(f"router.intent.model: cannot load {model}: {error}") from None


def _texts(profile: Profile) -> list[str]:
    """Its names come first, as words. They are all there is of a skill that says nothing."""
    names = " ".join([profile.skill_id, *profile.tags])
    words = re.sub(r"[_.:-]|(?<=[a-z])(?=[A-Z])", " ", names)
    said = filter(str.strip, (profile.description, *profile.examples[:_MAX_EXAMPLES]))
    return [text[:MAX_TEXT_CHARS] for text in (words, *said)]
