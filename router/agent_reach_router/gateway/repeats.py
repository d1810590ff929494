"""When two calls are one.

Inside a task the key leaves out who calls, so the agent that replaces a dead one gets the stored
reply. Each key starts with an id that tends to grow with time, which keeps its index cheap.
"""

from collections.abc import Sequence
from typing import Literal

from agent_reach.protocol import codec
from agent_reach_router.gateway.call import Call
from agent_reach_router.gateway.rules import Plan
from agent_reach_router.journal.call_writes import Key
from agent_reach_router.journal.side_effects import SideEffect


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


def worded(key: Key, content: str) -> Key:
    """For one wording under a name. It still finds its call when the name has gone to another."""
    return Key(f"{key.text} {content}")


def on_same_key(
    first: Call, content: str, *, stands_for_it: bool
) -> Literal["join", "send_again", "replace", "refuse"]:
    """What becomes of a call that has the key of an earlier one.

    `stands_for_it` says that other content is only other words: the first call is outstanding, or
    has been joined in these words before.
    """
    record, is_same = first.record, content == first.progress.content
    if record.state == "denied":
        return "join" if is_same else "replace"
    if record.effect == "refused":
        return "replace"
    if not is_same and not stands_for_it:
        return "refuse"
    return "send_again" if record.state == "failed" and not first.is_in_doubt else "join"


def same_among(outstanding: Sequence[SideEffect], new: SideEffect) -> SideEffect | None:
    """The outstanding call that a new one plainly is: its content, under its name or none."""
    same = (each for each in outstanding if each.content == new.content)
    return next((each for each in same if new.request_id in (None, each.request_id)), None)


def _key(lead: str, *parts: str | None) -> Key:
    return Key(f"{lead[:16]} {codec.digest([lead, *parts])}")
