"""Step 5, audit: the record of a call, and the forms in which it is shown.

Parameters are redacted before they enter the record. A result is stored whole, because a repeat
must get it, and is redacted on the way out to anyone but its caller.
"""

from typing import Any

from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRecord, CallRequest, Result
from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.files import FILE_KEY, is_reference
from agent_reach.protocol.names import moment, new_id
from agent_reach.protocol.tasks import Error
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings.targets import REDACTED
from agent_reach_router import redaction
from agent_reach_router.gateway import approvals
from agent_reach_router.gateway.execution import Outcome
from agent_reach_router.gateway.stored_call import DeliveryState, Origin, StoredCall
from agent_reach_router.redaction import Mask

MAX_EXCERPT_BYTES = 4096
TOO_LARGE = "[too large to keep]"


def new_call(
    identity_id: str | None,
    target_id: str,
    body: dict[str, Any],
    request: CallRequest,
    origin: Origin | None,
    traceparent: str,
    settings: Settings,
    now: float,
    inherited: Mask | None = None,
) -> StoredCall:
    """`inherited` is what the call's task hides."""
    call_id, mask = new_id(), Mask(redaction.names_at(target_id, settings))
    if inherited:
        mask = mask.widened(inherited.names, redaction.found_in(body, inherited.texts))
    extra = {key: body[key] for key in body if key not in CallRequest.__struct_fields__}
    record = CallRecord(
        call_id=call_id,
        request_id=request.request_id,
        task_id=request.task_id,
        root_task_id=origin.root_task_id if origin else None,
        identity_id=identity_id,
        target_id=target_id,
        action=request.action,
        params=mask.apply(request.params),
        extra=mask.apply(extra),
        state="running",
        created_at=moment(now),
    )
    sent = {key: body[key] for key in body if key != "hop_token"}
    sent["task_id"] = request.task_id or call_id
    content = codec.digest([request.action, request.params, extra])
    delivery = DeliveryState(sent, content, traceparent, origin)
    delivery.redact, delivery.quoted = mask.names, list(mask.texts)
    return StoredCall(record, delivery)


def refuse(call: StoredCall, error: AgentReachError, now: float) -> None:
    """Turn a call that was never claimed into the record of its refusal."""
    record, delivery = call.record, call.delivery
    detail = error.detail
    if delivery.redact and error.errors:  # a validator quotes the values that it refuses
        detail = (
            f"the request is invalid at {', '.join(each.pointer or '/' for each in error.errors)}"
        )
    if len(codec.to_json([record.params, record.extra])) > MAX_EXCERPT_BYTES:
        record.params, record.extra = TOO_LARGE, {}
    record.target_id = record.target_id[:128]
    delivery.origin = delivery.origin and replace(delivery.origin, scope=None, tree=None, levels=())
    call.end("refused", Error(error.code, detail[:1000]), now)


def screen(call: StoredCall, outcome: Outcome) -> Outcome:
    """Note where a reply quotes a redacted parameter, while the parameters are at hand."""
    delivery, error = call.delivery, outcome.error
    if not delivery.redact or outcome.result is None:
        return outcome
    texts = redaction.texts_under(delivery.body, delivery.redact)
    quoted = redaction.found_in([outcome.result.data, outcome.result.headers], texts)
    delivery.quoted = list({*delivery.quoted, *quoted})
    detail = error and redaction.without_texts(error.detail, [*texts, *delivery.quoted])
    return replace(outcome, error=error and Error(error.code, detail or ""))


def mask_of(call: StoredCall, settings: Settings) -> Mask:
    names = redaction.names_at(call.record.target_id, settings)
    return Mask((*call.delivery.redact, *names), tuple(call.delivery.quoted))


def masked_body(call: StoredCall, settings: Settings) -> dict[str, Any]:
    """Only the caller's own values are masked, so that it is still a call to the same action."""
    body, mask = call.delivery.body or {}, mask_of(call, settings)
    kept = body.keys() & {*CallRequest.__struct_fields__} - {"params"}
    masked: dict[str, Any] = mask.apply({key: body[key] for key in body if key not in kept})
    return {key: body[key] for key in body if key in kept} | masked


def shown(call: StoredCall, settings: Settings) -> CallRecord:
    """As operators see it."""
    record, mask = call.record, mask_of(call, settings)
    if record.hold:
        pending = approvals.with_terms(record.hold.pending, record, settings)
        record = replace(record, hold=replace(record.hold, pending=pending))
    if not mask.names:
        return record
    result, hold = record.result, record.hold
    if result is not None:
        result = Result(result.status, _masked_reply(result.data, mask), mask.apply(result.headers))
    if hold is not None:  # a reload may have added names since it was made
        late = Mask(tuple({*mask.names} - {*call.delivery.redact})).having_seen(call.delivery.body)
        hold = replace(hold, pending={key: late.apply(each) for key, each in hold.pending.items()})
    params, extra = mask.apply(record.params), mask.apply(record.extra)
    record = replace(record, requested_params=mask.apply(record.requested_params))
    return replace(record, params=params, extra=extra, result=result, hold=hold)


def without_notes(record: CallRecord) -> CallRecord:
    """What operators write down is for each other."""
    if not record.interventions and not record.findings:
        return record
    return replace(
        record,
        interventions=[replace(each, note="") for each in record.interventions],
        findings=[replace(each, note="") for each in record.findings],
    )


def summary(record: CallRecord) -> dict[str, Any]:
    """For the log and the task's timeline. It holds neither parameters nor the reply."""
    return {
        "call_id": record.call_id,
        "identity_id": record.identity_id,
        "target_id": record.target_id,
        "action": record.action,
        "state": record.state,
        "effect": record.effect,
        "status": record.result and record.result.status,
        "error": record.error,
        "attempt_count": record.attempt_count,
        "deduplicated": record.deduplicated,
        "duration_ms": record.duration_ms,
    }


def _masked_reply(data: Any, mask: Mask) -> Any:
    match data:
        case {"content_type": str(kind), "base64": str()} if "json" in kind or "text/" in kind:
            return data | {"base64": REDACTED}  # no field can be found in it
        case {"media_type": str(kind)} if is_reference(data) and (
            "json" in kind or "text/" in kind
        ):
            data = data | {FILE_KEY: REDACTED}
    return mask.apply(data)
