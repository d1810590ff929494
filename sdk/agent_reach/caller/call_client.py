"""The part of the asynchronous client that makes and decides calls."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypeVar

from msgspec import UNSET

from agent_reach.caller import reach
from agent_reach.caller.rejoin_hint import RejoinHint
from agent_reach.net.remote import Remote, path
from agent_reach.protocol import codec
from agent_reach.protocol.calls import (
    OPEN,
    CallApproval,
    CallRecord,
    CallResolution,
    CallState,
    Remark,
)
from agent_reach.protocol.names import new_id
from agent_reach.protocol.search import Causes
from agent_reach.protocol.tasks import (
    Denial,
)

T = TypeVar("T")


def on_the_wire(filters: Mapping[str, Any]) -> dict[str, Any]:
    """A time without a zone is local."""
    return {
        name: value.astimezone().isoformat() if isinstance(value, datetime) else value
        for name, value in filters.items()
    }


class CallClient:
    def __init__(self, router: Remote, retry_sec: float) -> None:
        self._router = router
        self._retry_sec = retry_sec

    async def reach(
        self,
        target_id: str,
        action: str | None = None,
        params: Any = None,
        *,
        request_id: str | None = None,
        task_id: str | None = None,
        wait: float | None = None,
        check: bool = True,
    ) -> CallRecord:
        """Make a call through the gateway. Returns once it has ended or is held, or after `wait`.

        The same `request_id` again gets the first call's record; with only a `task_id`, so do the
        same parameters. With `check`, a call that was refused or did not get through raises
        CallError.
        """
        request_id = request_id or (None if task_id else new_id())
        request = reach.request(action, params, request_id, task_id=task_id)
        name = "request_id={request_id!r}" if request_id else "task_id={task_id!r}"
        with RejoinHint(f"make the same call again with {name}", task_id, request_id):
            call = await reach.send(self._router, target_id, request, wait, self._retry_sec)
        return reach.checked(call) if check else call

    async def get_call(self, call_id: str, *, wait: float | None = 0) -> CallRecord:
        """The record once the call has ended, or after `wait` seconds. None waits without end."""
        call = await reach.read(self._router, call_id, 0, self._retry_sec)
        return await reach.follow(self._router, call, OPEN, wait, self._retry_sec)

    async def list_calls(
        self,
        *,
        q: str | None = None,
        state: CallState | list[CallState] | None = None,
        identity_id: str | None = None,
        target_id: str | None = None,
        action: str | None = None,
        task_id: str | None = None,
        root_task_id: str | None = None,
        cause: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = 50,
    ) -> list[CallRecord]:
        """Up to `limit` calls from the audit log, newest first. `q` is words, or an id's start."""
        filters = {"q": q, "state": state, "identity_id": identity_id, "target_id": target_id}
        filters |= {"action": action, "task_id": task_id, "root_task_id": root_task_id}
        return await self._list(
            CallRecord, "calls", limit, cause=cause, since=since, until=until, **filters
        )

    async def call_causes(self, /, **filters: Any) -> Causes:
        """Failed calls, grouped by cause. It takes the filters of `list_calls`."""
        return await self._causes("calls", filters)

    async def approve_call(
        self, call_id: str, hold_id: str, *, params: dict[str, Any] | None = None, note: str = ""
    ) -> CallRecord:
        """For operators and the action's approvers. `params` changes its `editable` fields.

        Raises Conflict if another decision came first.
        """
        return await self._act_on_call(call_id, "approve", CallApproval(hold_id, note, params))

    async def deny_call(
        self, call_id: str, hold_id: str, *, reason: str = "", note: str = ""
    ) -> CallRecord:
        """Likewise. The caller is returned the `reason`; only operators see the `note`."""
        return await self._act_on_call(call_id, "deny", Denial(hold_id, note, reason))

    async def resolve_call(
        self,
        call_id: str,
        *,
        applied: bool | None = None,
        result: Any = UNSET,
        same_as: str | None = None,
        note: str = "",
    ) -> CallRecord:
        """For operators: say whether an `unknown` call was `applied`, and with what `result`.

        Or, for a possible repeat, name the call that it is the `same_as`. Nothing is sent.
        """
        body = CallResolution(note, applied, result, same_as)
        return await self._act_on_call(call_id, "resolve", body)

    async def retry_call(self, call_id: str, *, note: str = "") -> CallRecord:
        """For operators: send a dead letter again. If it is `unknown`, look at the target first."""
        return await self._act_on_call(call_id, "retry", Remark(note))

    async def discard_call(self, call_id: str, *, note: str = "") -> CallRecord:
        """For operators: give a dead letter up."""
        return await self._act_on_call(call_id, "discard", Remark(note))

    async def _causes(self, what: str, filters: dict[str, Any]) -> Causes:
        target = path("causes", what, **on_the_wire(filters))
        reply = await self._router.call("GET", target, retry_sec=self._retry_sec)
        return codec.from_json(reply, Causes)

    async def _list(self, kind: type[T], what: str, limit: int, **filters: Any) -> list[T]:
        found: list[T] = []
        filters = on_the_wire(filters) | {"limit": min(limit, 1000)}
        async for item in self._router.walk(kind, what, retry_sec=self._retry_sec, **filters):
            found.append(item)
            if len(found) == limit:
                break
        return found

    async def _act_on_call(self, call_id: str, action: str, body: Any) -> CallRecord:
        reply = await self._router.call("POST", path("calls", call_id, action, wait=0), body)
        call = codec.from_json(reply, CallRecord)
        return await reach.follow(self._router, call, ["running"], None, self._retry_sec)
