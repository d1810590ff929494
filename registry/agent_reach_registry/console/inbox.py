"""What waits for a person, and the person's decisions."""

import asyncio
from typing import Any

from aiohttp import web

from agent_reach.protocol.calls import OPEN, CallRecord
from agent_reach.protocol.errors import invalid_field
from agent_reach.protocol.names import Page
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_registry.console.visit import Visit

_PER_STATE = 20
_CALL_WAIT_SEC = 3


async def show_inbox(visit: Visit) -> web.Response:
    async def tasks(state: str) -> Page[TaskRecord]:
        return await visit.get(Page[TaskRecord], "tasks", state=state, limit=_PER_STATE)

    async def calls(state: str) -> Page[CallRecord]:
        return await visit.get(Page[CallRecord], "calls", state=state, limit=_PER_STATE)

    held_tasks, stuck, held_calls, failed, unknown = await asyncio.gather(
        tasks("awaiting_approval"),
        tasks("needs_human"),
        calls("awaiting_approval"),
        calls("failed"),
        calls("unknown"),
    )
    # A held call holds its task under the same hold_id. That is one decision, shown as the call's.
    approvals = {each.hold.hold_id: each for each in _records(held_tasks, held_calls) if each.hold}
    asked_about = {each.hold.pending.get("call_id") for each in stuck.items if each.hold}
    return visit.render(
        "inbox.html",
        approvals=_oldest_first(list(approvals.values())),
        more_approvals=_older(
            ("tasks", "awaiting_approval", held_tasks), ("calls", "awaiting_approval", held_calls)
        ),
        stuck=_oldest_first(stuck.items),
        more_stuck=_older(("tasks", "needs_human", stuck)),
        dead_letters=_oldest_first(
            [each for each in _records(failed, unknown) if each.call_id not in asked_about]
        ),
        more_dead_letters=_older(("calls", "failed", failed), ("calls", "unknown", unknown)),
    )


async def decide_task(visit: Visit) -> web.Response:
    action, body = visit.request.match_info["action"], _verdict(visit)
    if action == "resolve":
        body |= _finding(visit) or _resolution(visit)
    await visit.post(TaskRecord, "tasks", visit.subject, action, body=body)
    return visit.go_back(action)


async def decide_call(visit: Visit) -> web.Response:
    action, body = visit.request.match_info["action"], _verdict(visit) | _finding(visit)
    if action == "retry" and visit.form.get("attempt_count", "").isdecimal():
        body["attempt_count"] = int(visit.form["attempt_count"])
    call = await visit.post(
        CallRecord, "calls", visit.subject, action, body=body, wait=_CALL_WAIT_SEC
    )
    if action not in ("approve", "retry"):
        return visit.go_back(action)
    if call.state in OPEN:
        return visit.go_back("held" if call.hold else "running")
    return visit.go_back(call.effect)


def _verdict(visit: Visit) -> dict[str, Any]:
    is_denial = visit.request.match_info["action"] == "deny"
    keys = ("hold_id", "note", "reason") if is_denial else ("hold_id", "note")
    return {key: visit.form[key] for key in keys if key in visit.form}


def _finding(visit: Visit) -> dict[str, Any]:
    """What the button that was pressed says of a call."""
    if "same_as" in visit.form:
        return {"same_as": visit.form["same_as"]}
    if "applied" not in visit.form:
        return {}
    if visit.form["applied"] != "true":
        return {"applied": False}
    has_result = visit.form.get("result", "").strip()
    return {"applied": True} | ({"result": visit.json_field("result")} if has_result else {})


def _resolution(visit: Visit) -> dict[str, Any]:
    how = visit.form.get("how", "")
    if how not in ("output", "tags", "error"):
        raise invalid_field("/how", "choose one of output, tags and error")
    if not (text := visit.form.get(how, "").strip()):
        raise invalid_field(f"/{how}", "is empty")
    if how == "error":
        return {how: text}
    return {how: visit.json_field(how) if how == "output" else visit.list_field(how)}


def _records(*pages: Page[Any]) -> list[Any]:
    return [each for page in pages for each in page.items]


def _oldest_first(records: list[Any]) -> list[Any]:
    """So that a newcomer does not push another's button under the pointer."""
    return sorted(records, key=lambda each: each.hold.expires_at if each.hold else each.created_at)


def _older(*lists: tuple[str, str, Page[Any]]) -> list[tuple[str, str, str]]:
    """The list, state and cursor for each kind that has more than the inbox shows."""
    return [(name, state, page.next) for name, state, page in lists if page.next]
