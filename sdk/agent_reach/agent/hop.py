"""What a handler is given, and the ways in which it can pass work on."""

import asyncio
import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from agent_reach.agent.polling import Poller
from agent_reach.caller import reach
from agent_reach.caller.client import RETRY_SEC, frozen, poll
from agent_reach.net.remote import Remote
from agent_reach.protocol import codec
from agent_reach.protocol.calls import OPEN, CallError, CallRecord
from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.hops import (
    Deferred,
    Delegation,
    HandedOff,
    HopRequest,
    Next,
    Note,
    Rejected,
)
from agent_reach.protocol.names import YEAR_SEC
from agent_reach.protocol.tasks import FINAL, Task, TaskRecord

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_MAX_RATE_LIMIT_WAIT_SEC = 10
_MAX_DETAIL = 2000
_COLLECTED = ("key_facts", "source_links", "user_preferences", "already_done", "blockers")
_TOP_LEVEL = ("current_state", "next_expected_steps", "constraints", "approval_required")


@dataclass(frozen=True)
class Handoff(Generic[T_co]):
    """Return this to finish a hop and send the task on, to a skill with `tags` or to `skill_id`.

    The next hop's payload is `payload`, or else `output`. The other arguments change the context;
    what they leave out stays as it is. `context` is for fields that have no argument of their own.
    """

    output: T_co = UNSET  # type: ignore[assignment]  # may be left out when `payload` is given
    _: KW_ONLY
    tags: Sequence[str] = ()
    skill_id: str | None = None
    intent: str | None = None
    fallback_tags: Sequence[str] = ()
    payload: Any = UNSET
    current_state: str | None = None
    next_expected_steps: Sequence[str] | None = None
    constraints: Mapping[str, Any] | None = None
    key_facts: Sequence[Any] | None = None
    source_links: Sequence[Any] | None = None
    user_preferences: Sequence[Any] | None = None
    already_done: Sequence[Any] | None = None
    blockers: Sequence[Any] | None = None
    approval_required: bool | None = None
    context: Mapping[str, Any] | None = None


class Reject(Exception):
    """Raise this when the hop is not for this skill. It is routed again, to `tags` if any."""

    def __init__(
        self, reason: str, *, tags: Sequence[str] = (), skill_id: str | None = None
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.tags = tags
        self.skill_id = skill_id


class Fail(Exception):
    """Raise this to end the task with no further attempt. The caller gets `code` and `detail`."""

    def __init__(self, detail: str, *, code: str = "failed") -> None:
        super().__init__(detail)
        self.detail = detail
        self.code = code


class RetryLater(Exception):
    """Raise this when the hop cannot be done now, as on a provider's 429. It costs no attempt.

    It is run again in `after_sec` seconds; without that, after a pause that grows. The task's
    deadline still applies.
    """

    def __init__(self, after_sec: float | None = None, detail: str = "") -> None:
        self.after_sec = None if after_sec is None else float(after_sec)
        if self.after_sec is not None and math.isnan(self.after_sec):
            raise ValueError("after_sec is not a number")
        super().__init__(after_sec, detail)
        self.detail = detail


def tag_list(tags: Sequence[str]) -> list[str]:
    return [tags] if isinstance(tags, str) else list(tags)


def handed_off(handoff: Handoff[Any]) -> HandedOff:
    def given(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(handoff, name)) is not None}

    context = {**(handoff.context or {}), **given(_TOP_LEVEL)}
    if collected := given(_COLLECTED):
        context["collected"] = {**context.get("collected", {}), **collected}
    tags, fallback_tags = tag_list(handoff.tags), tag_list(handoff.fallback_tags)
    wanted = Next(tags, handoff.skill_id, handoff.intent, fallback_tags, handoff.payload)
    return HandedOff(wanted, handoff.output, context)


def deferred(later: RetryLater) -> Deferred:
    after_sec = None if later.after_sec is None else min(max(later.after_sec, 0), YEAR_SEC)
    return Deferred(after_sec, str(later.detail)[:_MAX_DETAIL])


def rejected(reject: Reject) -> Rejected:
    wanted = Next(tag_list(reject.tags), reject.skill_id)
    return Rejected(str(reject.reason), wanted if wanted.names_someone else None)


class Hop:
    """One attempt at one hop. A handler gets it by having a parameter of this type.

    Its methods may be called from any thread.
    """

    def __init__(
        self,
        request: HopRequest,
        router: Remote,
        polling: Poller,
        send_note: Callable[[bytes], None],
    ) -> None:
        self.task_id = request.task_id
        self.hop = request.hop
        self.attempt = request.attempt
        self.instance_id = request.instance_id
        self.hop_token = request.hop_token
        self.skill_id = request.skill_id
        self.payload = request.payload
        self.intent = request.intent
        self.context = request.context
        self.task_payload = request.task_payload
        self.previous = request.previous
        self.rejections = request.rejections
        self.timeout_sec = request.timeout_sec
        self.traceparent = request.traceparent
        #: The attempt is over: cancelled, timed out or handed back. An `async def` handler is
        #: interrupted; a `def` handler should look here now and then, and return.
        self.cancelled = False
        self._router = router
        self._polling = polling
        self._send_note = send_note
        self._loop = asyncio.get_running_loop()
        self._thread_id = threading.get_ident()
        self._waits = 0
        self._delegated: Counter[str] | None = None

    def progress(self, data: Any) -> None:
        """Put any JSON value on the timeline."""
        self._note(Note("progress", data))

    def stream(self, text: str) -> None:
        """Send the next piece of a text. Pieces that follow closely are joined."""
        self._note(Note("text", text))

    def log(self, message: str, *, level: str = "info", **fields: Any) -> None:
        self._note(Note("log", {"level": level, "message": message, **fields}))

    def delegate(self, task: Task, *, key: str | None = None, check: bool = True) -> TaskRecord:
        """Run a sub-task and return its final record, whatever its state.

        If this hop is tried again, it joins the sub-task that it began before: the one with the
        same `key`, or with no key, the same content. Give a key when the content may vary. Within
        one attempt, a key that comes again with other content raises InvalidRequest; without
        `check`, it returns the first sub-task's record.
        """
        return self._block_on("adelegate", lambda: self.adelegate(task, key=key, check=check))

    async def adelegate(
        self, task: Task, *, key: str | None = None, check: bool = True
    ) -> TaskRecord:
        """`delegate` for `async def` handlers. Gather several to run them side by side."""
        name = self._subtask_name(task, key)
        digest = codec.digest([self.task_id, self.hop, name])
        task = replace(task, task_id=task.task_id or f"{self.task_id[:64]}.{digest[:20]}")
        body = Delegation(self.hop_token, frozen(task), name)
        where = ["tasks", self.task_id, "subtasks"]

        async def ask(wait_sec: float) -> TaskRecord:
            return await poll(self._router, "POST", where, body, FINAL, wait_sec, RETRY_SEC)

        try:
            with self._waiting():
                return await self._polling.until(ask, lambda record: record.state in FINAL)
        except InvalidRequest as error:
            if error.code != "key_reused":
                raise
            first = error.record = codec.read(error.record, TaskRecord)
            if check:
                raise
            return first

    def reach(
        self,
        target_id: str,
        action: str | None = None,
        params: Any = None,
        *,
        request_id: str | None = None,
        check: bool = True,
    ) -> CallRecord:
        """Act on an outside system through the gateway, once per task however often this is run.

        `request_id` names the call after what it is about, such as `refund-A-1`. A later attempt
        that asks under that name gets the first reply, however it words the parameters. This waits
        for a person if the call is held, and for a rate limit that soon passes. With `check`, a
        call that was refused or did not get through raises CallError.
        """
        options: dict[str, Any] = {"request_id": request_id, "check": check}
        return self._block_on("areach", lambda: self.areach(target_id, action, params, **options))

    async def areach(
        self,
        target_id: str,
        action: str | None = None,
        params: Any = None,
        *,
        request_id: str | None = None,
        check: bool = True,
    ) -> CallRecord:
        """`reach` for `async def` handlers."""
        request = reach.request(action, params, request_id, hop_token=self.hop_token)
        headers = {"traceparent": self.traceparent} if self.traceparent else None
        give_up_at = time.monotonic() + _MAX_RATE_LIMIT_WAIT_SEC
        while True:
            try:
                call = await reach.send(self._router, target_id, request, None, RETRY_SEC, headers)
                break
            except CallError as error:
                if error.call and not check:  # the request_id is that call's
                    return error.call
                pause_sec = error.retry_after_sec or 1
                if error.status != 429 or time.monotonic() + pause_sec > give_up_at:
                    raise
            await asyncio.sleep(pause_sec)
        if call.state in OPEN:
            call = await self._until_ended(call)
        return reach.checked(call) if check else call

    async def _until_ended(self, held: CallRecord) -> CallRecord:
        async def ask(wait_sec: float) -> CallRecord:
            return await reach.read(self._router, held.call_id, wait_sec, RETRY_SEC, self.hop_token)

        with self._waiting():
            call = await self._polling.until(ask, lambda call: call.state not in OPEN)
        call.deduplicated |= held.deduplicated
        return call

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Meanwhile the handler does not count against `max_concurrency`."""
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1

    def _subtask_name(self, task: Task, key: str | None) -> str:
        if key is not None:
            return codec.digest(key)
        name = codec.digest(task)
        self._delegated = self._delegated or Counter()
        self._delegated[name] += 1  # asking the same thing twice in one attempt means twice
        return f"{name}-{self._delegated[name]}"

    def _block_on(self, twin: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if threading.get_ident() == self._thread_id:
            raise RuntimeError(f"in an `async def` handler, use `await hop.{twin}(…)`")
        return asyncio.run_coroutine_threadsafe(work(), self._loop).result()

    def _note(self, note: Note) -> None:
        body = codec.to_json(note)
        if threading.get_ident() == self._thread_id:
            self._send_note(body)
        elif not self.cancelled:
            self._loop.call_soon_threadsafe(self._send_note, body)
