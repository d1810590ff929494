"""All that can be asked for, each under a name that every client takes.

Names do not depend on who asks. What server.yaml declares is named first, so an agent cannot take
over an action's name by registering a skill.
"""

import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, Literal

from msgspec import Struct

from agent_reach.protocol import codec
from agent_reach.protocol.manifest import JsonSchema
from agent_reach_hosting.config import Config
from agent_reach_hosting.schemas import Schema
from agent_reach_hosting.settings import Identity, Settings, allows
from agent_reach_hosting.settings.approval_rules import approval_of
from agent_reach_hosting.settings.approvals import Approval
from agent_reach_hosting.settings.targets import PLACEHOLDER, Action, ImportedAction, Target
from agent_reach_router.api.input_schemas import without_annotations
from agent_reach_router.gateway.access import may_call
from agent_reach_router.placement.fleet import Fleet
from agent_reach_router.placement.member import Offer
from agent_reach_router.registry_watcher import RegistryWatcher

# The names of the MCP server's own tools.
WAIT, ANSWER = "wait_for_result", "answer_task_question"

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]+")
_MAX_NAME = 64
# An A2A skill takes any payload, which would show a model no argument to fill in.
_MESSAGE = {
    "type": "object",
    "properties": {"text": {"type": "string", "description": "What to ask the agent, in words."}},
    "required": ["text"],
}


class Item(Struct, frozen=True):
    kind: Literal["skill", "flow", "target"]
    id: str
    description: str
    input_schema: JsonSchema
    output_schema: JsonSchema = True
    outputs_differ: bool = False  # between the agents that offer the skill
    action: str | None = None  # of a target that has actions
    tags: Sequence[str] = ()
    examples: Sequence[str] = ()
    is_read: bool = False
    idempotent: bool = False

    @property
    def title(self) -> str:
        return f"{self.id}:{self.action}" if self.action else self.id

    @property
    def wanted(self) -> dict[str, Any]:
        """The field of a task that asks for this skill or flow."""
        return {"flow" if self.kind == "flow" else "skill_id": self.id}

    def is_for(self, identity: Identity) -> bool:
        if self.kind == "target":
            return may_call(identity, self.id, self.action)
        return may_submit(identity) and allows(identity.may_use, self.id)


def may_submit(identity: Identity) -> bool:
    return "caller" in identity.roles or "operator" in identity.roles


class ToolCatalog:
    """Cached until the fleet or the settings change."""

    def __init__(self, registry: RegistryWatcher, config: Config) -> None:
        self._registry = registry
        self._config = config
        self._made_from: tuple[object, ...] = ()
        self._items: dict[str, Item] = {}

    async def of(self, identity: Identity) -> dict[str, Item]:
        """By name, in order."""
        await self._registry.catch_up()
        return {name: item for name, item in self._current().items() if item.is_for(identity)}

    async def find(self, name: str) -> Item | None:
        """Whoever may use it. A skill that has only just left is found, as it may be restarting."""
        if name not in self._current():
            await self._registry.catch_up()
        if item := self._current().get(name):
            return item
        since = time.monotonic() - self._config.current.router.route_timeout_grace
        lost = self._registry.fleet.lost([], name, since)
        return next((_skill(offer, outputs_differ=False) for _, offer in lost), None)

    async def skill_schemas(self, skill_id: str) -> list[Schema]:
        """Its input schemas, or those that it had, as it may be restarting."""
        fleet = self._registry.fleet
        if not fleet.lookup([], skill_id):
            await self._registry.catch_up()
        live = [group.input_schema for group in fleet.lookup([], skill_id)]
        return live or [offer.input_schema for _, offer in fleet.lost([], skill_id, -math.inf)]

    def _current(self) -> dict[str, Item]:
        fleet, settings = self._registry.fleet, self._config.current
        made_from = settings, fleet.epoch, fleet.version, len(fleet.members)
        if made_from != self._made_from:
            self._items = named([*_declared(settings), *_skills(fleet)])
            self._made_from = made_from
        return self._items


def named(items: Iterable[Item]) -> dict[str, Item]:
    """An item whose own name is unsafe or taken gets a digest after what can be kept of it."""
    found: dict[str, Item] = {}
    for item in items:
        name = own = f"{item.id}__{item.action}" if item.action else item.id
        while (
            name in found or name in (WAIT, ANSWER) or len(name) > _MAX_NAME or _UNSAFE.search(name)
        ):
            stem = _UNSAFE.sub("_", own).strip("_")[: _MAX_NAME - 9] or item.kind
            name = f"{stem}_{codec.digest([name, item.kind, item.title])[:8]}"
        found[name] = item
    return dict(sorted(found.items()))


def _declared(settings: Settings) -> Iterator[Item]:
    for target in settings.targets:
        if target.enabled and target.actions is None and not target.api:
            description = f"Send the arguments to the outside system {target.id}."
            yield Item("target", target.id, description, True, idempotent=target.idempotent)
        elif target.enabled and target.actions:
            yield from (_action(target, *each) for each in target.actions.items())
    for flow in settings.flows:
        schema = flow.schema.document if flow.schema else True
        yield Item("flow", flow.id, flow.description or flow.id, schema)


def _action(target: Target, name: str, action: Action) -> Item:
    path, _, query = action.path.partition("?")
    schema = dict(action.params_schema) if isinstance(action.params_schema, dict) else {}
    if "{" in action.path and not isinstance(action, ImportedAction):
        in_path = PLACEHOLDER.findall(path)
        implied = {each: {"type": "string"} for each in in_path + PLACEHOLDER.findall(query)}
        schema["properties"] = implied | schema.get("properties", {})
        schema["required"] = list(dict.fromkeys([*in_path, *schema.get("required", [])]))
    description = action.description or schema.get("description")
    description = description or f"The action {name} of {target.id}."
    return Item(
        "target",
        target.id,
        _with_terms(description, approval_of(action)),
        schema,
        action=name,
        is_read=action.is_read,
        idempotent=action.is_read or action.idempotent or target.idempotent,
    )


def _skills(fleet: Fleet) -> Iterator[Item]:
    """One item for each input schema that a skill has. Every router finds the same order.

    Annotations do not count: a default such as a host's name differs between replicas. Of an
    agent's versions, the one with the largest share has the skill's own name, and one with no share
    is shown only for a skill that the others lack.
    """

    @cache
    def shape(schema: Schema) -> str:
        return codec.digest(without_annotations(schema.document))

    def share(offer: Offer) -> float:
        return fleet.shares(offer.agent_id).get(offer.member.version, 0)

    def order(offer: Offer) -> tuple[str, float, str, str]:
        return offer.agent_id, -share(offer), shape(offer.input_schema), offer.skill.input_schema

    offers = [
        offer
        for member in fleet.members.values()
        if not member.instance.drained
        for offer in member.offers.values()
    ]
    outputs = {(each.skill.skill_id, shape(each.output_schema)) for each in offers}
    output_counts = Counter(skill_id for skill_id, _ in outputs)
    first: dict[tuple[str, str], Offer] = {}
    shared = {(each.agent_id, each.skill.skill_id) for each in offers if share(each)}
    for offer in sorted(offers, key=order):
        if share(offer) or (offer.agent_id, offer.skill.skill_id) not in shared:
            first.setdefault((offer.skill.skill_id, shape(offer.input_schema)), offer)
    for offer in sorted(first.values(), key=lambda each: each.skill.skill_id):
        yield _skill(offer, outputs_differ=output_counts[offer.skill.skill_id] > 1)


def _skill(offer: Offer, *, outputs_differ: bool) -> Item:
    skill, is_a2a = offer.skill, offer.member.instance.manifest.runtime.transport == "a2a"
    return Item(
        "skill",
        skill.skill_id,
        _with_approval(skill.description or skill.skill_id, skill.approval_required),
        _MESSAGE if is_a2a else offer.input_schema.document,
        offer.output_schema.document,
        outputs_differ,
        tags=sorted(offer.tags),
        examples=skill.examples,
    )


def _with_terms(description: str, approval: Approval | None) -> str:
    """The condition is not told, or a model would split its work to stay below it."""
    if approval and approval.when:
        description += "\n\nSome uses wait for a person's approval."
    else:
        description = _with_approval(description, approval is not None)
    if approval and approval.editable:
        description += f" The approver may change: {', '.join(approval.editable)}."
    return description


def _with_approval(description: str, is_required: bool) -> str:
    return f"{description}\n\nA person must approve each use." if is_required else description
