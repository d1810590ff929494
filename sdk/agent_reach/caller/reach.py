"""Making a call through the gateway, for clients and handlers alike."""

import time
from collections.abc import Collection
from typing import Any

from msgspec import Raw

from agent_reach.net.remote import Remote, encode, pace, path
from agent_reach.protocol import codec
from agent_reach.protocol.calls import (
    HOP_TOKEN_HEADER,
    CallError,
    CallRecord,
    CallRequest,
    CallState,
    is_in,
)
from agent_reach.protocol.errors import AgentReachError, Unavailable

POLL_SEC = 20.0


def request(action: str | None, params: Any, request_id: str | None, **more: Any) -> CallRequest:
    """The parameters are encoded now, so that every try sends the same."""
    return CallRequest(action, Raw(encode({} if params is None else params)), request_id, **more)


async def send(
    router: Remote,
    target_id: str,
    request: CallRequest,
    wait_sec: float | None,
    retry_sec: float,
    headers: dict[str, str] | None = None,
) -> CallRecord:
    """The request is sent again only if no router answered it, so retries never multiply."""
    first_sec = POLL_SEC if wait_sec is None else min(wait_sec, POLL_SEC)
    target = path("reach", target_id, wait=first_sec).removeprefix("/v1")
    try:
        reply = await router.call(
            "POST",
            target,
            request,
            timeout_sec=first_sec + 15,
            retry_sec=retry_sec,
            headers=headers,
        )
    except AgentReachError as error:
        if isinstance(error, Unavailable) and error.is_outage:
            raise
        refusal = CallError(
            error.code,
            error.detail,
            status=error.status,
            errors=error.errors,
            retry_after_sec=error.retry_after_sec,
        )
        refusal.call = refusal.record = error.record and codec.read(error.record, CallRecord)
        raise refusal from None
    call = codec.from_json(reply, CallRecord)
    left_sec = None if wait_sec is None else wait_sec - first_sec
    return await follow(router, call, ["running"], left_sec, retry_sec, request.hop_token)


async def follow(
    router: Remote,
    call: CallRecord,
    while_in: Collection[CallState],
    wait_sec: float | None,
    retry_sec: float,
    hop_token: str | None = None,
) -> CallRecord:
    deadline, was_repeat = (
        None if wait_sec is None else time.monotonic() + wait_sec,
        call.deduplicated,
    )
    while is_in(call, while_in):
        left_sec = POLL_SEC if deadline is None else min(deadline - time.monotonic(), POLL_SEC)
        if left_sec <= 0:
            break
        began = time.monotonic()
        call = await read(router, call.call_id, round(left_sec, 3), retry_sec, hop_token)
        call.deduplicated |= was_repeat
        if is_in(call, while_in):
            await pace(began, left_sec)
    return call


async def read(
    router: Remote, call_id: str, wait_sec: float, retry_sec: float, hop_token: str | None = None
) -> CallRecord:
    reply = await router.call(
        "GET",
        path("calls", call_id, wait=wait_sec, as_caller="true"),
        timeout_sec=wait_sec + 15,
        retry_sec=retry_sec,
        headers={HOP_TOKEN_HEADER: hop_token} if hop_token else None,
    )
    return codec.from_json(reply, CallRecord)


def checked(call: CallRecord) -> CallRecord:
    """Raises CallError unless the call did its job, or may yet do it."""
    if (failure := call.failure) is None:
        return call
    status = call.result.status if call.result and call.state == "delivered" else 502
    error = CallError(failure.code, failure.detail, status=status, record=call)
    error.call, error.request_id = call, call.request_id
    raise error
