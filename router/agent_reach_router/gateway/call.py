"""A call as the journal holds it."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from agent_reach.protocol import codec
from agent_reach.protocol.calls import DEAD_LETTERS, CallRecord, CallState
from agent_reach.protocol.tasks import Error
from agent_reach_router.journal.call_reads import StoredCall
from agent_reach_router.journal.side_effects import Level, SideEffect


class Origin(Struct, frozen=True, omit_defaults=True):
    """The task that asks for a call, where that has been proved."""

    task_id: str = ""
    root_task_id: str = ""
    hop: int | None = None
    attempt: int | None = None
    skill_id: str | None = None
    # The rest is only for a hop or a flow. `scope` and `tree` are the names under which its task
    # and its root, retried or not, keep calls.
    scope: str | None = None
    tree: str | None = None
    levels: tuple[Level, ...] = ()
    step: str | None = None  # of a flow: unlike the request_id, it is the same in every run


class Progress(Struct, omit_defaults=True):
    """What a router needs to carry a call on, and nobody is shown."""

    # The body as it came, without its hop_token. Dropped once the call cannot be sent again.
    body: dict[str, Any] | None
    content: str  # a digest of the action and the parameters
    traceparent: str
    origin: Origin | None = None  # of whoever last sent it off
    joined: list[Origin] = []  # later attempts that have asked for it while it was open
    is_detached: bool = False  # an operator has sent it off, after its hop had ended
    redact: tuple[str, ...] = ()  # as it was; a later reload may add names, but reveals nothing
    quoted: list[str] = []  # redacted values that the record may hold under other names
    # A digest of the rules under which a person was shown it. It is sent under no others.
    shown_under: str | None = None
    is_approved: bool = False
    is_not_a_repeat: bool = False  # a person has approved it beside its rivals
    # Whose permission it is sent under: the caller, or a repeater. None once an operator sends it.
    sender_id: str | None = None
    target_id: str | None = None  # the fallback that has its turn, if one has
    tries: int = 0  # at that target, since the call was last sent off
    not_before: float = 0.0
    retry_until: float = 0.0
    # Set from the commit before a request leaves until the commit of what came of it.
    sending_since: float | None = None
    safe_to_repeat: bool = False  # that request
    is_read: bool = False
    is_write: bool = False  # at its own target


@dataclass(slots=True)
class Call:
    record: CallRecord
    progress: Progress
    revision: int = 0  # 0 until the first commit
    owner: str | None = None
    committed_state: CallState | None = None
    committed_hold_id: str | None = None
    # Until it is claimed, the flow's run that asks for it. If that has gone to another router, it
    # may have been undone already, and the call must not follow.
    run_id: str | None = None

    @classmethod
    def of(cls, stored: StoredCall) -> "Call":
        row = stored.row
        record = codec.from_json(row.record, CallRecord)
        record.repeat_count = stored.repeats
        progress = codec.from_json(row.progress, Progress)
        hold_id = record.hold.hold_id if record.hold else None
        return cls(record, progress, row.revision, row.owner, record.state, hold_id)

    @property
    def target_id(self) -> str:
        return self.progress.target_id or self.record.target_id

    @property
    def scope(self) -> str | None:
        return self.progress.origin.scope if self.progress.origin else None

    @property
    def tree(self) -> str | None:
        return self.progress.origin.tree if self.progress.origin else None

    @property
    def waiters(self) -> list[Origin]:
        """The attempts whose tasks are held while the call is. Its hold ends with the first's."""
        origin = self.progress.origin
        if origin is None or origin.scope is None or self.progress.is_detached:
            return []
        return [origin, *self.progress.joined]

    @property
    def is_in_doubt(self) -> bool:
        return self.record.effect == "perhaps_applied"

    @property
    def can_be_sent_again(self) -> bool:
        """By an operator. Nobody else would ask again for a compensation that was refused."""
        origin, record = self.progress.origin, self.record
        is_undo = origin is not None and (origin.step or "").endswith(".undo")
        is_refused = record.state == "delivered" and record.effect == "refused"
        return record.state in DEAD_LETTERS or (is_undo and is_refused and bool(self.progress.body))

    @property
    def side_effect(self) -> SideEffect:
        record, progress = self.record, self.progress
        action = record.name if progress.is_write else None
        name = (progress.origin and progress.origin.step) or record.request_id
        return SideEffect(record.call_id, action, name, progress.content)

    def send_off(self, sender_id: str | None, retry_for_sec: float, now: float) -> None:
        """Start, or start again, at the call's own target and with all its attempts to spend."""
        record, progress = self.record, self.progress
        record.state = "running"
        record.effect = "perhaps_applied" if self.is_in_doubt else None
        record.hold = record.error = record.result = record.served_by = record.duration_ms = None
        progress.target_id, progress.tries, progress.not_before = None, 0, 0.0
        progress.sender_id, progress.retry_until = sender_id, now + retry_for_sec

    def end(self, state: CallState, error: Error | None, now: float) -> None:
        record = self.record
        record.state, record.error, record.hold = state, error, None
        record.duration_ms = round(max(now - record.created_at.timestamp(), 0) * 1000, 3)
        if not self.can_be_sent_again:
            self.progress.body = None
