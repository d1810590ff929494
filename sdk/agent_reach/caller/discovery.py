"""Asking a router where work would go, without running any."""

from collections.abc import Sequence
from typing import Self

from agent_reach.caller.client import RETRY_SEC
from agent_reach.net.remote import Remote, Urls, path
from agent_reach.net.tokens import Token
from agent_reach.protocol import codec
from agent_reach.protocol.tasks import Candidate, Decision, Task


class Router:
    """The arguments are those of `AsyncClient`."""

    def __init__(
        self, url: Urls | None = None, *, token: Token | None = None, retry_sec: float = RETRY_SEC
    ) -> None:
        self._router = Remote("router", url, token)
        self._retry_sec = retry_sec

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._router.close()

    async def filter_by_tags(self, tags: Sequence[str]) -> list[Candidate]:
        """Each skill, on each instance, that has all the tags; the healthiest first."""
        pages = self._router.walk(
            Candidate, "candidates", retry_sec=self._retry_sec, tag=tags, limit=1000
        )
        found = [candidate async for candidate in pages]
        return sorted(found, key=lambda each: (-each.health_score, -each.history_success_rate))

    async def route(self, task: Task) -> Decision:
        """Where the task would go now, or the reasons why it would go nowhere."""
        reply = await self._router.call("POST", path("route"), task, retry_sec=self._retry_sec)
        return codec.from_json(reply, Decision)
