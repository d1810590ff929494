"""A call as the journal holds it."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from agent_reach.protocol.calls import CallRecord, CallState
from agent_reach.protocol.tasks import Error


class Origin(Struct, frozen=True):
    """The task that a call belongs to, where that has been proved."""

    hop: int | None = None
    attempt: int | None = None
    skill_id: str | None = None
    # Only for a call with a hop_token: the name under which its task, retried or not, keeps calls.
    scope: str | None = None


class Progress(Struct, omit_defaults=True):
    """What a router needs to carry a call on, and nobody is shown."""

    # The body as it came, without its hop_token. Dropped once the call cannot be sent again.
    body: dict[str, Any] | None
    content: str  # a digest of the action and the parameters
    traceparent: str
    origin: Origin | None = None
    redact: tuple[str, ...] = ()  # as it was; a later reload may add names, but reveals nothing
    quoted: list[str] = []  # redacted values that the stored reply holds
    # Whose permission it is sent under: the caller, or a repeater. None once an operator sends it.
    sender_id: str | None = None
    target_id: str | None = None  # the fallback that has its turn, if one has
    tries: int = 0  # at that target, since the call was last sent off
    not_before: float = 0.0
    retry_until: float = 0.0
    # Set from the commit before a request leaves until the commit of what came of it.
    sending_since: float | None = None
    safe_to_repeat: bool = False  # that request


@dataclass(slots=True)
class Call:
    record: CallRecord
    progress: Progress
    revision: int = 0  # 0 until the first commit
    owner: str | None = None
    committed_state: CallState | None = None
    # Until it is claimed, the flow's run that asks for it. If that has gone to another router, it
    # may have been undone already, and the call must not follow.
    run_id: str | None = None

    @property
    def target_id(self) -> str:
        return self.progress.target_id or self.record.target_id

    @property
    def scope(self) -> str | None:
        return self.progress.origin.scope if self.progress.origin else None

    def send_off(self, sender_id: str | None, retry_for_sec: float, now: float) -> None:
        """Start, or start again, at the call's own target and with all its attempts to spend."""
        record, progress = self.record, self.progress
        record.state = "running"
        record.hold = record.error = record.result = record.served_by = record.duration_ms = None
        progress.target_id, progress.tries, progress.not_before = None, 0, 0.0
        progress.sender_id, progress.retry_until = sender_id, now + retry_for_sec

    def end(self, state: CallState, error: Error | None, now: float) -> None:
        record = self.record
        record.state, record.error, record.hold = state, error, None
        record.duration_ms = round(max(now - record.created_at.timestamp(), 0) * 1000, 3)
        if state not in ("failed", "unknown"):
            self.progress.body = None
