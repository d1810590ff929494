"""What every transport has in common: the attempts that are open on one instance."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import aiohttp
from msgspec import Struct

from agent_reach.net.jobs import Jobs
from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.files import File
from agent_reach.protocol.hops import MAX_BODY_HEADER, Answer, HopRequest, Note
from agent_reach.protocol.manifest import Runtime
from agent_reach_hosting.config import Config
from agent_reach_router.transports.agent_clock import AgentClock

CONNECT_TIMEOUT_SEC = 5
# An instance that has not answered a ping for this long gets no new hops until it does.
SILENCE_SEC = 3
_ADVICE = '; if it runs where routers cannot dial it, use transport="connect"'

TransportCode = Literal[
    "busy",  # not started
    "unreachable",  # not started
    "handed_back",  # started, and given up by an agent that is stopping
    "connection_lost",
    "bad_reply",
    "hop_timeout",
    "input_required",  # started, and an external agent wants what no answer can give it
]


class TransportError(NamedTuple):
    """An attempt that ended without an answer."""

    code: TransportCode
    detail: str
    retry_after_sec: float | None = None

    @property
    def is_unsent(self) -> bool:
        return self.code in ("busy", "unreachable")

    def after_start(self) -> "TransportError":
        """For a later request of an attempt, which has begun even if that request was not sent."""
        return TransportError("connection_lost", self.detail) if self.is_unsent else self


class Asked(Struct, frozen=True):
    """An external agent's question. Its task there stays open for the answer."""

    remote_id: str
    question: str
    mark: str  # tells this question from a later one in the same words
    # Once it has been put to the caller.
    agent_id: str = ""
    skill_id: str = ""
    wait_key: str = ""
    wait_id: str = ""


class Reply(NamedTuple):
    asked: Asked
    answer: Any


class Conversation(NamedTuple):
    """An external agent's own ids for an attempt's task and its session, and what it is owed."""

    remote_id: str | None = None
    context_id: str | None = None
    reply: Reply | None = None
    files: Sequence[tuple[File, bytes]] = ()  # of the payload or the reply: it cannot download them


Outcome = Answer | Asked | TransportError

HANDED_BACK = TransportError("handed_back", "the agent stopped before it had finished")


def too_large(max_bytes: int) -> TransportError:
    detail = f"the agent's answer is larger than limits.max_body_bytes ({max_bytes})"
    return TransportError("bad_reply", detail)


class Listener(Protocol):
    conversation: Conversation

    def on_note(self, note: Note) -> None: ...

    def on_named(self, named: Conversation) -> None: ...

    def on_outcome(self, outcome: Outcome) -> None: ...

    def on_moved(self, router_id: str) -> None:
        """The instance is connected to that router now, and the attempt goes on."""


class Channel(ABC):
    def __init__(
        self, runtime: Runtime, session: aiohttp.ClientSession, config: Config, jobs: Jobs
    ) -> None:
        self.runtime = runtime
        self.listeners: dict[str, Listener] = {}  # by hop_token, until each has its outcome
        self._session = session
        self._config = config
        self._jobs = jobs
        self._agent_clock = AgentClock()
        self._was_reached = False
        self.on_silence: Callable[[bool], None] = lambda is_silent: None

    @abstractmethod
    def run(self, request: HopRequest, listener: Listener, *, may_repeat: bool) -> None:
        """Start the attempt, or join it if the agent knows it already.

        If it `may_repeat`, it can be taken back or sent again without knowing whether it began.
        """

    @abstractmethod
    def fetch(self, request: HopRequest, listener: Listener) -> None:
        """Join the attempt if the agent knows its token or its remote id. Never start it."""

    @abstractmethod
    def detach(self, hop_token: str, *, over: bool) -> None:
        """Stop listening. If the attempt is `over`, the agent should stop it and forget it."""

    @abstractmethod
    def close(self) -> None:
        """Give up the connections."""

    async def is_frozen(self, patience_sec: float = CONNECT_TIMEOUT_SEC) -> bool:
        """Whether the endpoint is silent. Any reply, or a refusal, is a sign of life."""
        timeout = aiohttp.ClientTimeout(total=patience_sec)
        try:
            async with self._session.options(
                self.runtime.endpoint, timeout=timeout, allow_redirects=False
            ):
                return False
        except TimeoutError:
            return True
        except aiohttp.ClientError:
            return False

    def end_all(self, failure: TransportError) -> None:
        for hop_token in list(self.listeners):
            self._end(hop_token, failure)

    def _cannot_dial(self, detail: str) -> TransportError:
        return TransportError("unreachable", detail if self._was_reached else detail + _ADVICE)

    def _headers(self) -> dict[str, str]:
        headers = {MAX_BODY_HEADER: str(self._config.current.limits.max_body_bytes)}
        if self.runtime.auth_token:
            headers["Authorization"] = f"Bearer {self.runtime.auth_token}"
        return headers

    def _stamped(self, request: HopRequest) -> bytes:
        request.sent_at = self._agent_clock.at(time.monotonic())
        return codec.to_json(request)

    def _end(self, hop_token: str, outcome: Outcome) -> None:
        if listener := self.listeners.pop(hop_token, None):
            listener.on_outcome(outcome)

    def _read_answer(self, body: bytes, *, packed: bool = False) -> Outcome:
        max_nesting = self._config.current.limits.max_nesting
        try:
            return codec.parse(body, Answer, max_nesting, packed=packed)  # type: ignore[arg-type]  # a union
        except InvalidRequest as error:
            return TransportError("bad_reply", f"the agent's answer is unusable: {error}")
