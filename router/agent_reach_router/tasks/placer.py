"""Placement with its two waits: for the registry's latest word, and for an intent's match.

No skill is passed over on the word of a stale snapshot. So the router catches up before it falls
back or gives up, and also before an intent chooses among all skills, where a newcomer's task would
go to a lesser match. That last wait is dropped while the registry is silent.
"""

import time

from agent_reach_hosting.config import Config
from agent_reach_router.placement import policies
from agent_reach_router.placement.intent.intents import Intents
from agent_reach_router.placement.intent.llm import Complete
from agent_reach_router.placement.place import Placement, PlacementRequest
from agent_reach_router.registry_watcher import RegistryWatcher
from agent_reach_router.tasks.slots import Slots

# The first request that can be placed, or else all of them, as their intents have left them.
Choice = tuple[PlacementRequest, Placement] | list[PlacementRequest]


class Placer:
    def __init__(self, config: Config, registry: RegistryWatcher, complete: Complete) -> None:
        """Raises if a policy or the matcher in the settings cannot be loaded."""
        policies.load_named(config.current)
        self.slots = Slots(registry.fleet)
        self.intents = Intents(config, registry.fleet, complete)
        self._registry = registry
        self._asked_at = registry.heard_at  # when the last finished catch-up began

    def at_once(self, alternatives: list[PlacementRequest]) -> Choice | None:
        """The usual case: tags or a skill_id settle it."""
        if not alternatives or (
            alternatives[0].intent and self.intents.applies_to(alternatives[0])
        ):
            return None
        placement = self.slots.place(alternatives[0])
        return (alternatives[0], placement) if placement else None

    async def choose(self, alternatives: list[PlacementRequest]) -> Choice:
        registry = self._registry
        is_silent = registry.heard_at < self._asked_at
        if alternatives and (
            is_silent or registry.fleet.lookup(alternatives[0].tags, alternatives[0].skill_id)
        ):
            choice = await self._first_to_fit(alternatives[:1])
            if not isinstance(choice, list):
                return choice
        asked_at = time.monotonic()
        await registry.catch_up()
        self._asked_at = asked_at
        return await self._first_to_fit(alternatives)

    async def _first_to_fit(self, alternatives: list[PlacementRequest]) -> Choice:
        unmet = []
        for request in alternatives:
            if self.intents.applies_to(request):
                request = await self.intents.narrow(request)
            if placement := self.slots.place(request):
                return request, placement
            unmet.append(request)
        return unmet
