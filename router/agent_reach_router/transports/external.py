"""Hops to an agent that speaks A2A or MCP.

A manifest only says which agent is meant. The URL, the command and the credentials come from this
router's settings, so nothing that is registered can make a router run or send anything else.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

import aiohttp
import jmespath
from jmespath.exceptions import JMESPathError

from agent_reach.net.jobs import Jobs
from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.hops import Done, Failed, HandedOff, HopRequest, Next, Note, Rejected
from agent_reach.protocol.manifest import Runtime
from agent_reach.protocol.tasks import Error
from agent_reach_hosting import log
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings.external import ExternalAgent, HandoffSettings
from agent_reach_router.transports.channel import (
    Channel,
    Listener,
    Outcome,
    TransportError,
    too_large,
)
from agent_reach_router.transports.connector import (
    CUT_OFF,
    AgentUnavailable,
    Connector,
    RemoteAttempt,
    SkillListing,
)
from agent_reach_router.transports.connectors import Connectors

_MAX_DETAIL = 2000

_Work = Callable[[ExternalAgent, Connector, RemoteAttempt], Awaitable[Outcome]]


class ExternalChannel(Channel):
    def __init__(
        self,
        agent_id: str,
        connectors: Connectors,
        runtime: Runtime,
        session: aiohttp.ClientSession,
        config: Config,
        jobs: Jobs,
    ) -> None:
        super().__init__(runtime, session, config, jobs)
        self._agent_id = agent_id
        self._connectors = connectors
        self._carriers: dict[str, asyncio.Task[None]] = {}  # by hop_token
        self._attempts: dict[
            str, tuple[Connector, RemoteAttempt]
        ] = {}  # of those that have a connector

    def run(self, request: HopRequest, listener: Listener, *, may_repeat: bool) -> None:
        self._begin(request.hop_token, listener, partial(self._send, request))

    def fetch(self, request: HopRequest, listener: Listener, remote_id: str | None) -> None:
        self._begin(request.hop_token, listener, partial(self._rejoin, request, remote_id))

    def detach(self, hop_token: str, *, over: bool) -> None:
        self.listeners.pop(hop_token, None)
        carrier, begun = self._carriers.pop(hop_token, None), self._attempts.pop(hop_token, None)
        if carrier and begun and over:
            self._jobs.spawn(self._cancel(*begun, carrier))
        elif carrier:
            carrier.cancel()

    def close(self) -> None:
        for carrier in self._carriers.values():
            carrier.cancel()

    async def is_frozen(self, patience_sec: float = 0) -> bool:
        """Removing it from the settings lets its hops finish, within their timeouts."""
        return False

    def _begin(self, hop_token: str, listener: Listener, work: _Work) -> None:
        self.listeners[hop_token] = listener
        self._carriers[hop_token] = self._jobs.spawn(self._carry(hop_token, listener, work))

    async def _carry(self, hop_token: str, listener: Listener, work: _Work) -> None:
        self._connectors.running_hops[self._agent_id] += 1
        try:
            async with self._connectors.use(self._agent_id) as (entry, connector):
                attempt = RemoteAttempt(
                    partial(self._pass_on, hop_token, connector), listener.on_remote_task
                )
                self._attempts[hop_token] = connector, attempt
                try:
                    outcome = self._vetted(await work(entry, connector, attempt), connector)
                except AgentUnavailable as error:
                    raise AgentUnavailable(connector.redact.text(str(error))) from None
                finally:
                    attempt.is_named.set()
                    self._attempts.pop(hop_token, None)
        except AgentUnavailable as error:
            outcome = TransportError("unreachable", str(error))
        except Exception as error:  # the task must hear of it, or it would wait out its time
            log.error("external_hop_failed", error, agent_id=self._agent_id)
            outcome = TransportError("bad_reply", f"the answer is unusable: {type(error).__name__}")
        finally:
            self._connectors.running_hops[self._agent_id] -= 1
        self._end(hop_token, outcome)

    async def _send(
        self,
        request: HopRequest,
        entry: ExternalAgent,
        connector: Connector,
        attempt: RemoteAttempt,
    ) -> Outcome:
        name = entry.name_of(request.skill_id)
        if not entry.offers(name):
            return Rejected(f"{name} is not among the skills that `only` allows")
        outcome = await connector.run(name, request, attempt)
        return _with_skill_settings(outcome, request, entry, connector.listing)

    async def _rejoin(
        self,
        request: HopRequest,
        remote_id: str | None,
        entry: ExternalAgent,
        connector: Connector,
        attempt: RemoteAttempt,
    ) -> Outcome:
        if remote_id is None:
            return CUT_OFF
        attempt.remote_id = remote_id
        attempt.is_named.set()
        return _with_skill_settings(
            await connector.rejoin(attempt), request, entry, connector.listing
        )

    async def _cancel(
        self, connector: Connector, attempt: RemoteAttempt, carrier: asyncio.Task[None]
    ) -> None:
        try:
            await connector.cancel(attempt)
        finally:
            carrier.cancel()

    def _pass_on(self, hop_token: str, connector: Connector, note: Note) -> None:
        if listener := self.listeners.get(hop_token):
            body = codec.to_json(connector.redact.data(note))
            with contextlib.suppress(InvalidRequest):
                listener.on_note(codec.parse(body, Note, self._config.current.limits.max_nesting))

    def _vetted(self, outcome: Outcome, connector: Connector) -> Outcome:
        if isinstance(outcome, TransportError):
            return outcome._replace(detail=connector.redact.text(outcome.detail)[:_MAX_DETAIL])
        body = codec.to_json(connector.redact.data(outcome))
        if len(body) > (max_bytes := self._config.current.limits.max_body_bytes):
            return too_large(max_bytes)
        return self._read_answer(body)


def _with_skill_settings(
    outcome: Outcome, hop: HopRequest, entry: ExternalAgent, listing: SkillListing
) -> Outcome:
    name = entry.name_of(hop.skill_id)
    terms = entry.skill_settings(name)
    if isinstance(outcome, TransportError) and outcome.code == "input_required":
        once = listing.is_at_most_once(name) if terms.at_most_once is None else terms.at_most_once
        return outcome if once else Rejected(outcome.detail)  # a retry would only ask again
    if isinstance(outcome, Done) and terms.next:
        return _hand_on(outcome, terms.next, hop)
    return outcome


def _hand_on(done: Done, handoff: HandoffSettings, hop: HopRequest) -> Outcome:
    known = {
        "output": done.output,
        "payload": hop.payload,
        "task_payload": hop.task_payload if hop.hop > 1 else hop.payload,
    }
    try:
        payload = jmespath.search(handoff.payload or "output", known)
    except (JMESPathError, TypeError) as error:
        return Failed(Error("invalid_handoff", f"next.payload fails on this output: {error}"))
    return HandedOff(Next(list(handoff.tags), handoff.skill_id, payload=payload), done.output)
