"""Step 5, audit: the record of a call, and the form in which it is shown.

Parameters are redacted before they enter the record. A result is stored whole, because a repeat
must get it, and is redacted on the way out to anyone but its caller.
"""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRecord, CallRequest, Result
from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.names import moment, new_id
from agent_reach.protocol.tasks import Error, Hold
from agent_reach.server.settings import Settings
from agent_reach_router.gateway.call import Call, Origin, Progress
from agent_reach_router.gateway.rules import Plan

REDACTED = "[redacted]"

_SHORTEST_TEXT_TO_HUNT = 4
_MAX_TEXTS_TO_HUNT = 32
_MAX_REFUSED_BYTES = 4096


def new_call(
    identity_id: str | None,
    target_id: str,
    body: dict[str, Any],
    request: CallRequest,
    origin: Origin | None,
    traceparent: str,
    settings: Settings,
    now: float,
) -> Call:
    call_id, names = new_id(), redacted_names(target_id, settings)
    extra = {key: body[key] for key in body if key not in CallRequest.__struct_fields__}
    record = CallRecord(
        call_id=call_id,
        request_id=request.request_id,
        task_id=request.task_id,
        identity_id=identity_id,
        target_id=target_id,
        action=request.action,
        params=without_fields(request.params, names),
        extra=without_fields(extra, names),
        state="running",
        created_at=moment(now),
    )
    sent = {key: body[key] for key in body if key != "hop_token"}
    sent["task_id"] = request.task_id or call_id
    content = codec.digest([request.action, request.params, extra])
    return Call(record, Progress(sent, content, traceparent, origin, names))


def refuse(call: Call, error: AgentReachError, now: float) -> None:
    """Turn a call that was never claimed into the record of its refusal."""
    record, progress = call.record, call.progress
    detail = error.detail
    if progress.redact and error.errors:  # a validator quotes the values that it refuses
        detail = (
            f"the request is invalid at {', '.join(each.pointer or '/' for each in error.errors)}"
        )
    if len(codec.to_json([record.params, record.extra])) > _MAX_REFUSED_BYTES:
        record.params, record.extra = "[too large to keep]", {}
    record.target_id = record.target_id[:128]
    progress.origin = progress.origin and replace(progress.origin, scope=None)
    call.end("refused", Error(error.code, detail[:1000]), now)


def hold(call: Call, plan: Plan, settings: Settings, now: float) -> None:
    record, actions = call.record, plan.target.actions or {}
    pending = {
        "call_id": record.call_id,
        "target_id": record.target_id,
        "action": record.action,
        "method": plan.method,
        "path": actions[record.action or ""].path.partition("?")[0],
        "params": record.params,
    }
    reason = f"the action {record.target_id}:{record.action} asks for approval"
    record.state = "awaiting_approval"
    record.hold = Hold(new_id(), reason, moment(now + settings.router.hold_timeout_sec), pending)


def remember_texts(call: Call) -> None:
    """Note where the reply quotes a redacted parameter, while the parameters are at hand."""
    progress, result = call.progress, call.record.result
    if progress.redact and result is not None:
        values = islice(_texts_under(progress.body, progress.redact), _MAX_TEXTS_TO_HUNT)
        # An error page may quote the URL, where they are percent-encoded.
        texts = {form for value in values for form in (value, quote(value, safe=""))}
        written = codec.to_json(result.data)
        progress.quoted = [text for text in texts if codec.to_json(text)[1:-1] in written]


def shown(call: Call, settings: Settings) -> CallRecord:
    record, progress = call.record, call.progress
    names = (*progress.redact, *redacted_names(record.target_id, settings))
    if not names:
        return record
    result, hold = record.result, record.hold
    params = without_fields(record.params, names)
    if result is not None:
        result = Result(
            result.status, without_texts(without_fields(result.data, names), progress.quoted)
        )
    if hold is not None:
        hold = replace(hold, pending=hold.pending | {"params": params})
    return replace(
        record, params=params, extra=without_fields(record.extra, names), result=result, hold=hold
    )


def summary(record: CallRecord) -> dict[str, Any]:
    """For the log and the task's timeline. It holds neither parameters nor the reply."""
    return {
        "call_id": record.call_id,
        "identity_id": record.identity_id,
        "target_id": record.target_id,
        "action": record.action,
        "state": record.state,
        "status": record.result and record.result.status,
        "error": record.error,
        "attempt_count": record.attempt_count,
        "deduplicated": record.deduplicated,
        "duration_ms": record.duration_ms,
    }


def without_fields(value: Any, names: Collection[str]) -> Any:
    """Blank the named fields, at any depth and in any letter case."""
    if names and isinstance(value, dict):
        return {
            key: REDACTED if key.casefold() in names else without_fields(each, names)
            for key, each in value.items()
        }
    if names and isinstance(value, list):
        return [without_fields(each, names) for each in value]
    return value


def without_texts(value: Any, texts: Collection[str]) -> Any:
    """Blank the texts wherever they stand."""
    if not texts:
        return value
    if isinstance(value, dict):
        return {
            without_texts(key, texts): without_texts(each, texts) for key, each in value.items()
        }
    if isinstance(value, list):
        return [without_texts(each, texts) for each in value]
    if isinstance(value, str):
        for text in sorted(texts, key=len, reverse=True):  # one may be a part of another
            value = value.replace(text, REDACTED)
    return REDACTED if type(value) is int and str(value) in texts else value


def redacted_names(target_id: str, settings: Settings) -> tuple[str, ...]:
    """A call to a misspelt target may hold the secrets of any."""
    target = settings.targets_by_id.get(target_id)
    if target is not None and not target.redact and not target.fallback:
        return ()
    related = settings.targets if target is None else settings.with_fallbacks(target)
    return tuple({name.casefold(): None for each in related for name in each.redact})


def _texts_under(value: Any, names: Collection[str], is_under: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _texts_under(each, names, is_under or key.casefold() in names)
    elif isinstance(value, list):
        for each in value:
            yield from _texts_under(each, names, is_under)
    elif is_under and type(value) in (str, int) and len(str(value)) >= _SHORTEST_TEXT_TO_HUNT:
        yield str(value)
