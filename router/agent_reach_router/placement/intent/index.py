"""A matcher, kept fitted to the fleet's skills. All of its work is done off the event loop.

It is fitted when an intent finds that the skills have changed, not when they change, so a fleet
that is only ever asked by tags pays nothing.
"""

import re
from collections.abc import Sequence
from typing import Protocol

from agent_reach.protocol.errors import AgentReachError
from agent_reach.server.placement_settings import IntentSettings
from agent_reach_router.placement.intent.lexical import Lexical
from agent_reach_router.placement.member import Profile

MAX_TEXT_CHARS = 1000
_MAX_EXAMPLES = 100

Ranking = list[tuple[Profile, float]]  # best first


class MatcherFailed(AgentReachError):
    def __init__(self, detail: str) -> None:
        super().__init__("matcher_failed", detail)


class Matcher(Protocol):
    """Used by one thread at a time."""

    threshold: float  # the default

    def fit(self, skills: Sequence[Sequence[str]]) -> None:
        """Each skill is given as the texts that stand for it."""

    def scores(self, text: str) -> list[float]:
        """One for each skill, from 0 to 1."""


class Index:
    def __init__(self, settings: IntentSettings) -> None:
        """It may download a model."""
        self.kind = settings.matcher, settings.model
        self.matcher = _open(settings)
        self._fitted: frozenset[Profile] | None = None
        self._profiles: list[Profile] = []

    def rank(self, text: str, profiles: frozenset[Profile]) -> Ranking:
        if profiles != self._fitted:
            # Sorted, so that all routers break ties alike.
            self._fitted, self._profiles = None, sorted(profiles)
            self.matcher.fit(list(map(_texts, self._profiles)))
        self._fitted = profiles
        scores = self.matcher.scores(text[:MAX_TEXT_CHARS])
        return sorted(zip(self._profiles, scores, strict=True), key=lambda each: -each[1])


def _open(settings: IntentSettings) -> Matcher:
    return Lexical()


def _texts(profile: Profile) -> list[str]:
    names = " ".join([re.sub(r"(?<=[a-z])(?=[A-Z])", " ", profile.skill_id), *profile.tags])
    texts = re.sub(r"[_.:-]", " ", names), profile.description, *profile.examples[:_MAX_EXAMPLES]
    return [text[:MAX_TEXT_CHARS] for text in texts if text.strip()]
