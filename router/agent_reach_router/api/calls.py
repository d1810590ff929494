"""Making calls, reading the audit log, and people's decisions on calls."""

import dataclasses
import time
from datetime import datetime
from functools import partial
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from agent_reach.protocol.calls import (
    CALL_ID_HEADER,
    HOP_TOKEN_HEADER,
    OPEN,
    CallApproval,
    CallRecord,
    CallRequest,
    CallResolution,
    CallRetry,
    CallState,
    Remark,
)
from agent_reach.protocol.errors import AgentReachError, Conflict
from agent_reach.protocol.names import Page
from agent_reach.protocol.tasks import Denial, Verdict
from agent_reach_hosting.access import ANY_ROLE, APPROVER, OPERATOR, Audience, identify
from agent_reach_hosting.config import Config
from agent_reach_hosting.exchange import Exchange, Limit, Query, Wait
from agent_reach_hosting.grants import GRANT
from agent_reach_hosting.routes import Reply, Route, Signature
from agent_reach_router.api.paging import WaitQuery, cursor_of, position_of
from agent_reach_router.flows import decisions as runs
from agent_reach_router.gateway import approvals, audit, decisions, files
from agent_reach_router.gateway.gateway import Gateway
from agent_reach_router.gateway.incoming import IncomingCall
from agent_reach_router.gateway.stored_call import StoredCall
from agent_reach_router.journal import call_reads
from agent_reach_router.tasks.store import TaskStore

_READERS: Audience = (*ANY_ROLE, "approver")
_STATUSES: dict[CallState, int] = {
    "delivered": 200,
    "degraded": 200,
    "running": 202,
    "awaiting_approval": 202,
    "failed": 502,
    "unknown": 502,
    "denied": 403,
    "discarded": 410,
}


class ReadQuery(Query):
    wait: Wait = 0
    as_caller: bool = False  # with the result unredacted, as the call itself would have given it


class CallQuery(Query):
    state: CallState | None = None
    identity_id: str | None = None
    target_id: str | None = None
    task_id: str | None = None
    since: Annotated[datetime, Meta(tz=True)] | None = None
    limit: Limit = 50
    cursor: str | None = None


class CallApi:
    def __init__(self, gateway: Gateway, tasks: TaskStore, config: Config) -> None:
        self._tasks = tasks
        self._gateway = gateway
        self._config = config

    def routes(self) -> list[Route]:
        one = "/v1/calls/{id}"
        return [
            Route(
                "POST",
                "/reach/{target_id:[^/]+}",
                "public",  # it asks who calls by itself, so that it can put a refusal on record
                self.reach,
                "Make a call",
                tuple(sorted(set(_STATUSES.values()))),
                shown=Signature(WaitQuery, CallRequest, CallRecord),
            ),
            Route("GET", "/v1/calls", _READERS, self.list_calls, "The audit log"),
            Route("GET", one, _READERS, self.read, "Read a call, or wait for its end"),
            Route("POST", f"{one}/approve", APPROVER, self.approve, "Approve a held call"),
            Route("POST", f"{one}/deny", APPROVER, self.deny, "Deny a held call"),
            Route("POST", f"{one}/resolve", OPERATOR, self.resolve, "Say what became of a call"),
            Route("POST", f"{one}/retry", OPERATOR, self.retry, "Send a dead letter again"),
            Route("POST", f"{one}/discard", OPERATOR, self.discard, "Give a dead letter up"),
        ]

    async def reach(self, exchange: Exchange) -> Reply[CallRecord]:
        request, settings, target_id = (
            exchange.request,
            exchange.settings,
            exchange.path("target_id"),
        )
        identity, traceparent = None, exchange.traceparent()
        try:
            identity = await identify(request, self._config)
            wait_sec = exchange.query(WaitQuery).wait
            body = await exchange.body(dict[str, Any])
        except AgentReachError as refusal:
            who, blank = (identity.id if identity else None, target_id), CallRequest(params=None)
            call = audit.new_call(*who, {}, blank, None, traceparent, settings, time.time())
            await self._gateway.record_refusal(call, refusal, settings)
            raise
        asked = IncomingCall(
            identity, target_id, body, request.headers.get("Idempotency-Key"), traceparent
        )
        call, is_repeat = await self._gateway.reach(asked, settings)
        call = await self._gateway.wait(call, ["running"], wait_sec, fresh=not is_repeat)
        record = audit.without_notes(call.record)
        headers = {CALL_ID_HEADER: record.call_id}
        status = _STATUSES.get(record.state, 202)  # a later version's router may have written it
        return Reply(replace(record, deduplicated=is_repeat), status, headers)

    async def read(self, exchange: Exchange, query: ReadQuery) -> CallRecord:
        identity = exchange.identity
        call = await self._gateway.store.load(exchange.path("id"))
        is_caller = call.record.identity_id == identity.id
        if hop_token := exchange.request.headers.get(HOP_TOKEN_HEADER):
            is_caller |= await self._gateway.is_for_attempt(call, hop_token, identity)
        if not is_caller and "operator" not in identity.roles:
            self._check_approver(exchange, call)
            return _shown(exchange, await self._gateway.wait(call, OPEN, query.wait))
        call = await self._gateway.wait(call, OPEN, query.wait)
        if hop_token and call.record.same_as and call.record.failure:
            call = await self._gateway.wait(
                await self._gateway.original_of(call), OPEN, min(query.wait, 5)
            )
            call = dataclasses.replace(call, record=replace(call.record, deduplicated=True))
        record = (
            call.record if is_caller and query.as_caller else audit.shown(call, exchange.settings)
        )
        return (
            record
            if "operator" in identity.roles and not hop_token
            else audit.without_notes(record)
        )

    async def list_calls(self, exchange: Exchange, query: CallQuery) -> Page[CallRecord]:
        identity = exchange.identity
        equal = {
            key: getattr(query, key) for key in ("state", "identity_id", "target_id", "task_id")
        }
        own_only, also = "operator" not in identity.roles, []
        if own_only and (actions := _actions_to_list(exchange, query.state)):
            also.append(call_reads.held_for(identity.id, actions))
        elif own_only:
            if query.identity_id not in (None, identity.id):
                return Page([])
            equal["identity_id"] = identity.id
        since = query.since.timestamp() if query.since else None
        script = call_reads.page(equal, since, position_of(query.cursor), query.limit, *also)
        stored, last = await self._gateway.store.journal.read(script)
        return Page([_shown(exchange, StoredCall.of(each)) for each in stored], cursor_of(last))

    async def approve(self, exchange: Exchange, query: WaitQuery, body: CallApproval) -> CallRecord:
        await self._check_may_decide(exchange, body)
        if body.params:
            held = await self._gateway.store.load(exchange.path("id"))
            await files.admit_from(exchange.identity, body.params, held, self._tasks)
        call = await self._gateway.approve(exchange.path("id"), body, exchange.actor, body.params)
        return await self._outcome(exchange, call, query.wait)

    async def deny(self, exchange: Exchange, query: WaitQuery, body: Denial) -> CallRecord:
        await self._check_may_decide(exchange, body)
        rule = partial(decisions.deny, body, exchange.actor)
        return await self._change(exchange, rule, query.wait)

    async def resolve(
        self, exchange: Exchange, query: WaitQuery, body: CallResolution
    ) -> CallRecord:
        call = await self._gateway.store.load(exchange.path("id"))
        await runs.check_result(call, body, self._tasks)
        await files.admit_from(exchange.identity, body, call, self._tasks)
        call = await self._gateway.resolve(exchange.path("id"), body, exchange.actor)
        return await self._outcome(exchange, call, query.wait)

    async def retry(self, exchange: Exchange, query: WaitQuery, body: CallRetry) -> CallRecord:
        call = await self._gateway.store.load(exchange.path("id"))
        decisions.check_dead_letter(call)
        await runs.check_dead_letter(call, self._tasks)
        call = await self._gateway.retry(exchange.path("id"), body, exchange.actor)
        return await self._outcome(exchange, call, query.wait)

    async def discard(self, exchange: Exchange, query: WaitQuery, body: Remark) -> CallRecord:
        rule = partial(decisions.discard, body.note, exchange.actor)
        return await self._change(exchange, rule, query.wait)

    async def _check_may_decide(self, exchange: Exchange, verdict: Verdict) -> None:
        """The decision names this hold, so it cannot land on a later one of another kind."""
        if "operator" not in exchange.identity.roles:
            call = await self._gateway.store.load(exchange.path("id"))
            self._check_approver(exchange, call)
            hold = call.record.hold
            if hold is None or (hold.kind, hold.hold_id) != ("approval", verdict.hold_id):
                raise Conflict("hold_over", "this hold has been decided, or has expired")

    def _check_approver(self, exchange: Exchange, call: StoredCall) -> None:
        if not approvals.is_put_to(_approver_ids(exchange), call, exchange.settings):
            raise self._gateway.store.not_found(call.id)

    async def _change(
        self, exchange: Exchange, rule: decisions.CallRule, wait_sec: float | None
    ) -> CallRecord:
        call = await self._gateway.change(exchange.path("id"), rule)
        return await self._outcome(exchange, call, wait_sec)

    async def _outcome(
        self, exchange: Exchange, call: StoredCall, wait_sec: float | None
    ) -> CallRecord:
        """If the call has been enqueued, the answer waits for what comes of it."""
        call = await self._gateway.wait(call, ["running"], wait_sec)
        return _shown(exchange, call)


def _shown(exchange: Exchange, call: StoredCall) -> CallRecord:
    identity, record = exchange.identity, audit.shown(call, exchange.settings)
    if "operator" in identity.roles:
        return record
    record = audit.without_notes(record)
    return record if record.identity_id == identity.id else approvals.for_approver(record)


def _approver_ids(exchange: Exchange) -> list[str]:
    return exchange.request[GRANT].approver_ids(exchange.settings)


def _actions_to_list(exchange: Exchange, state: CallState | None) -> list[str]:
    """Whose holds an approver gets. One who makes calls too must ask for that state."""
    is_only_approver = set(exchange.identity.roles) == {"approver"}
    if state == "awaiting_approval" or (state is None and is_only_approver):
        return approvals.actions_of(_approver_ids(exchange), exchange.settings)
    return []
