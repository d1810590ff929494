"""What A2A and MCP have in common: a list of skills, and attempts that end in an outcome."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from agent_reach.protocol.files import File
from agent_reach.protocol.hops import HopRequest, Note
from agent_reach.protocol.manifest import JsonSchema, Skill
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings.external import Connection
from agent_reach_router.transports.channel import Conversation, Outcome, Reply, TransportError
from agent_reach_router.transports.redaction import Redactor

CUT_OFF = TransportError(
    "connection_lost", "the router changed in mid-hop, and cannot ask how it went"
)

# Of whatever comes with no schema of its own.
CONTENT_SCHEMA: JsonSchema = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "data": {"type": "array"},
        "files": {"type": "array", "items": {"type": "object"}},
    },
    "required": ["text"],
}


def content(text: str, data: list[Any], files: list[dict[str, Any]]) -> dict[str, Any]:
    return {"text": text} | {key: each for key, each in (("data", data), ("files", files)) if each}


class AgentUnavailable(Exception):
    """An external agent cannot be used, for the reason in the message."""


@dataclass
class SkillListing:
    """What an agent says of itself. Each `skill_id` is still its own name for the skill."""

    display_name: str | None = None
    skills: list[Skill[JsonSchema]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def is_at_most_once(self, name: str) -> bool:
        return all(skill.at_most_once for skill in self.skills if skill.skill_id == name)


@dataclass
class RemoteAttempt:
    """One attempt, as far as it has come."""

    note: Callable[[Note], None]
    on_named: Callable[[Conversation], None]
    remote_id: str | None = None
    context_id: str | None = None
    reply: Reply | None = None
    files: Sequence[tuple[File, bytes]] = ()
    is_named: asyncio.Event = field(default_factory=asyncio.Event)  # or never will be


class Connector(ABC):
    """The way to one external agent, for probes and hops alike. It connects when it must."""

    def __init__(self, agent_id: str, connection: Connection, config: Config) -> None:
        self.agent_id = agent_id
        self.connection = connection
        self.listing = SkillListing()  # the last one
        self.redact = Redactor(connection.secrets)
        self._config = config

    @abstractmethod
    async def refresh(self) -> None:
        """Bring `listing` up to date. Raises AgentUnavailable."""

    @abstractmethod
    async def run(self, name: str, request: HopRequest, attempt: RemoteAttempt) -> Outcome:
        """Send the hop once. AgentUnavailable means that it was not sent."""

    async def answer(self, name: str, request: HopRequest, attempt: RemoteAttempt) -> Outcome:
        """Send the attempt's `reply` once. AgentUnavailable means that it was not sent."""
        return CUT_OFF

    async def rejoin(self, attempt: RemoteAttempt) -> Outcome:
        """Wait for the attempt by its `remote_id`."""
        return CUT_OFF

    async def cancel(self, attempt: RemoteAttempt) -> None:  # noqa: B027  # it may have nothing to do
        """Tell the agent to stop, where cancelling `run` would not."""

    @abstractmethod
    async def close(self) -> None:
        """It may be called twice."""
