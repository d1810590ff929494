"""When two calls are one.

Inside a task the key leaves out who calls, so the agent that replaces a dead one gets the stored
reply. Each key starts with an id that tends to grow with time, which keeps its index cheap.
"""

from agent_reach.protocol import codec
from agent_reach.protocol.errors import invalid_field
from agent_reach_router.gateway.call import Call
from agent_reach_router.gateway.rules import Plan
from agent_reach_router.journal.call_writes import Key


def keys(call: Call, plan: Plan) -> list[Key]:
    record, content = call.record, call.progress.content
    who, target_id, request_id = record.identity_id, record.target_id, record.request_id
    if call.scope and request_id:
        found = [named_in_task(call.scope, target_id, record.action, request_id)]
    elif request_id:
        found = [_key(request_id, "named", who, target_id)]
    elif plan.is_read:  # so that polling sees fresh data
        found = []
    elif call.scope:
        found = [_key(call.scope, "in a task", target_id, content)]
    elif record.task_id:
        found = [_key(record.task_id, "for a task", who, target_id, content)]
    else:
        found = []
    if plan.target.dedupe_window_ms and not plan.is_read:
        recent = _key("", "recent", who, target_id, content)
        found.append(recent._replace(for_sec=plan.target.dedupe_window_ms / 1000))
    return found


def named_in_task(scope: str, target_id: str, action: str | None, request_id: str) -> Key:
    return _key(scope, "named in a task", target_id, action, request_id)


def check_same(first: Call, repeat: Call) -> None:
    """Inside a task, a request_id stands for the deed, however a model words it the second time."""
    if not repeat.scope and first.progress.content != repeat.progress.content:
        detail = "was used before, for a call with another action or other parameters"
        raise invalid_field("/request_id", detail, "request_id_reused")


def _key(lead: str, *parts: str | None) -> Key:
    return Key(f"{lead[:16]} {codec.digest([lead, *parts])}")
