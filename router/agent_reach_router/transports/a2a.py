"""The `a2a` transport: a hop is one message, the task that the agent makes of it, and answers."""

import asyncio
import contextlib
import time

import httpx2
from a2a import types as a2a
from a2a.client import A2AClientError, Client, ClientCallContext, ClientConfig, ClientFactory
from a2a.utils.errors import (
    A2AError,
    ContentTypeNotSupportedError,
    InvalidParamsError,
    TaskNotFoundError,
)
from msgspec.structs import replace
from yarl import URL

from agent_reach.net import tracing
from agent_reach.protocol.hops import Failed, HopRequest
from agent_reach.protocol.manifest import JsonSchema, Skill
from agent_reach.protocol.tasks import Error
from agent_reach_hosting import log
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings.external import Connection
from agent_reach_router.transports import a2a_card, sdk_http
from agent_reach_router.transports.a2a_messages import RemoteTask, to_request
from agent_reach_router.transports.channel import CONNECT_TIMEOUT_SEC, Outcome, TransportError
from agent_reach_router.transports.connector import (
    CONTENT_SCHEMA,
    AgentUnavailable,
    Connector,
    RemoteAttempt,
    SkillListing,
)

_FIRST_POLL_SEC = 0.05
_LONGEST_POLL_SEC = 1.0
# How long a task that has started may stay out of reach.
_UNREACHABLE_SEC = 10
_REFUSED = "\nThe agent refused the last answer: "
_ANSWER_IN_DOUBT = TransportError(
    "connection_lost", "the answer was cut off, and the agent's task shows no sign of it"
)


class A2aConnector(Connector):
    def __init__(self, agent_id: str, connection: Connection, config: Config) -> None:
        super().__init__(agent_id, connection, config)
        self._url = URL(connection.url or "")
        self._http = sdk_http.open_client(connection.headers, config)
        self._known: tuple[a2a.AgentCard, Client] | None = None

    async def refresh(self) -> None:
        await self._read_card()

    async def run(self, name: str, request: HopRequest, attempt: RemoteAttempt) -> Outcome:
        card, _ = self._known or await self._read_card()
        task = RemoteTask(attempt, self._config.current.limits.max_body_bytes)
        sent = await self._send(to_request(card, name, request, attempt), request, task)
        if isinstance(sent, InvalidParamsError) and attempt.context_id and not attempt.remote_id:
            attempt.context_id = None  # the agent may have let it expire, and has begun nothing
            sent = await self._send(to_request(card, name, request, attempt), request, task)
        if sent and not isinstance(sent, Exception):
            return sent
        if attempt.remote_id is not None:
            return await self._poll(attempt.remote_id, task)
        nothing = "the agent answered with neither a message nor a task"
        return (
            _outcome_of(sent)
            if isinstance(sent, Exception)
            else TransportError("bad_reply", nothing)
        )

    async def answer(self, name: str, request: HopRequest, attempt: RemoteAttempt) -> Outcome:
        assert attempt.reply
        asked = attempt.reply.asked
        card, client = self._known or await self._read_card()
        task = RemoteTask(attempt, self._config.current.limits.max_body_bytes)
        with contextlib.suppress(Exception):  # then the answer itself will meet what is wrong
            async with asyncio.timeout(_UNREACHABLE_SEC):
                found = await client.get_task(a2a.GetTaskRequest(id=asked.remote_id))
            if outcome := task.before_answer(found, has_missed_stream=card.capabilities.streaming):
                return outcome
        sent = await self._send(to_request(card, name, request, attempt), request, task)
        if not isinstance(sent, Exception):
            return sent or await self._poll(asked.remote_id, task)
        if task.has_heard:
            return await self._poll(asked.remote_id, task)
        if isinstance(sent, InvalidParamsError | ContentTypeNotSupportedError):
            question = asked.question.partition(_REFUSED)[0]
            return replace(asked, question=f"{question}{_REFUSED}{sent}")
        failure = _outcome_of(sent)
        if isinstance(failure, TransportError) and not failure.is_unsent:
            return await self._poll(asked.remote_id, task, is_in_doubt=True)
        return failure

    async def rejoin(self, attempt: RemoteAttempt) -> Outcome:
        task = RemoteTask(attempt, self._config.current.limits.max_body_bytes)
        return await self._poll(attempt.remote_id or "", task, is_in_doubt=True)

    async def cancel(self, attempt: RemoteAttempt) -> None:
        try:
            async with asyncio.timeout(2 * CONNECT_TIMEOUT_SEC):
                await attempt.is_named.wait()
                if attempt.remote_id:
                    _, client = self._known or await self._read_card()
                    await client.cancel_task(a2a.CancelTaskRequest(id=attempt.remote_id))
        except Exception as error:
            detail = self.redact.text(sdk_http.describe(error))
            log.warning("external_cancel_failed", agent_id=self.agent_id, detail=detail)

    async def close(self) -> None:
        await self._http.aclose()

    async def _send(
        self, message: a2a.SendMessageRequest, hop: HopRequest, task: RemoteTask
    ) -> Outcome | Exception | None:
        """None if the reply has ended while the task goes on."""
        _, client = self._known or await self._read_card()
        context = ClientCallContext(service_parameters=tracing.outward(hop.traceparent) or None)
        events = client.send_message(message, context=context)
        try:
            async with contextlib.aclosing(events):  # type: ignore[type-var]  # it is a generator
                async for event in events:
                    if outcome := task.take(event):
                        return outcome
        except Exception as error:  # the SDK lets its parsers' errors through
            return error
        return None

    async def _poll(
        self, remote_id: str, task: RemoteTask, *, is_in_doubt: bool = False
    ) -> Outcome:
        """For an agent that does not stream, a stream that broke, and a takeover.

        If it `is_in_doubt` whether an answer was sent, the task must soon show that it was.
        """
        pause_sec, heard_at = _FIRST_POLL_SEC, time.monotonic()
        sign_due_at = heard_at + _UNREACHABLE_SEC
        while True:
            try:
                async with asyncio.timeout(_UNREACHABLE_SEC):
                    card, client = self._known or await self._read_card()
                    found = await client.get_task(a2a.GetTaskRequest(id=remote_id))
            except TaskNotFoundError:
                return TransportError("connection_lost", "the agent has no record of its task")
            except Exception as error:
                if time.monotonic() - heard_at >= _UNREACHABLE_SEC:
                    return TransportError("connection_lost", sdk_http.describe(error))
            else:
                heard_at = time.monotonic()
                event = a2a.StreamResponse(task=found)
                if outcome := task.take(event, has_missed_stream=card.capabilities.streaming):
                    return outcome
                if is_in_doubt and task.may_lack_answer and heard_at >= sign_due_at:
                    return _ANSWER_IN_DOUBT
            await asyncio.sleep(pause_sec)
            pause_sec = min(2 * pause_sec, _LONGEST_POLL_SEC)

    async def _read_card(self) -> tuple[a2a.AgentCard, Client]:
        card = a2a_card.parse(await self._fetch_card(), self._config.current.limits.max_nesting)
        warnings = a2a_card.pin_origin(card, self._url)
        streams = card.capabilities.streaming
        options = ClientConfig(
            streaming=streams,
            polling=not streams,  # or there would be no id to cancel until it was too late
            httpx_client=self._http,
            supported_protocol_bindings=a2a_card.BINDINGS,
        )
        try:
            self._known = card, ClientFactory(options).create(card)
        except ValueError:
            raise AgentUnavailable("the agent card has no JSONRPC or HTTP+JSON interface") from None
        skills = card.skills or [a2a.AgentSkill(id=self.agent_id, description=card.description)]
        self.listing = SkillListing(card.name, list(map(_skill, skills)), warnings)
        return self._known

    async def _fetch_card(self) -> bytes:
        for url in a2a_card.urls(self._url):
            try:
                response = await self._http.get(str(url), timeout=CONNECT_TIMEOUT_SEC)
            except httpx2.RequestError as error:
                raise AgentUnavailable(sdk_http.describe(error)) from None
            if response.status_code != 404:
                break
        if response.status_code != 200:
            raise AgentUnavailable(
                f"the request for the agent card got HTTP {response.status_code}"
            )
        return response.content


def _skill(skill: a2a.AgentSkill) -> Skill[JsonSchema]:
    return Skill(
        skill.id,
        input_schema=True,
        output_schema=CONTENT_SCHEMA,
        description=skill.description or skill.name,
        tags=list(skill.tags),
        examples=list(skill.examples),
        at_most_once=True,
    )


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, A2AError) and not isinstance(error, A2AClientError):
        return Failed(Error("a2a_error", str(error)))
    unusable = f"the agent's answer is unusable: {sdk_http.describe(error)}"
    return sdk_http.network_error(error) or TransportError("bad_reply", unusable)
