"""The fleet's instances by agent and version."""

import math
import random
from collections.abc import Collection
from typing import NamedTuple

from agent_reach_hosting.protocol.versions import UNVERSIONED
from agent_reach_router.placement.member import Member

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Release(NamedTuple):
    agent_id: str
    version: str


class Releases:
    def __init__(self) -> None:
        self.versioned: set[str] = set()  # the agents with an instance that names a version
        self._members: dict[str, dict[str, set[Member]]] = {}
        self._draws: dict[str, float] = {}

    def versions(self, agent_id: str) -> Collection[str]:
        return self._members.get(agent_id, {}).keys()

    def members(self, agent_id: str, version: str) -> Collection[Member]:
        return self._members.get(agent_id, {}).get(version, ())

    def contested(self, member: Member) -> Release | None:
        """The member's, if its agent has another version too."""
        agent_id = member.instance.manifest.agent_id
        return Release(agent_id, member.version) if len(self.versions(agent_id)) > 1 else None

    def next_draw(self, agent_id: str) -> float:
        """From 0 to 1. Steps of the golden ratio fill that range evenly however few they are, so a
        split is right to within a few tasks, where random draws would stray by dozens.
        """
        draw = (self._draws.get(agent_id, random.random()) + _GOLDEN_RATIO) % 1
        if agent_id in self.versioned:
            self._draws[agent_id] = draw
        return draw

    def add(self, member: Member) -> None:
        agent_id = member.instance.manifest.agent_id
        self._members.setdefault(agent_id, {}).setdefault(member.version, set()).add(member)
        if member.version != UNVERSIONED:
            self.versioned.add(agent_id)

    def remove(self, member: Member) -> None:
        agent_id = member.instance.manifest.agent_id
        by_version = self._members[agent_id]
        by_version[member.version].remove(member)
        if not by_version[member.version]:
            del by_version[member.version]
        if by_version.keys() <= {UNVERSIONED}:
            self.versioned.discard(agent_id)
            self._draws.pop(agent_id, None)
        if not by_version:
            del self._members[agent_id]
