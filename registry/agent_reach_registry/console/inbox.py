"""What waits for a person, and the person's decisions."""

import asyncio
from typing import Any

from aiohttp import web

from agent_reach.protocol.calls import OPEN, CallRecord
from agent_reach.protocol.errors import Conflict, invalid_field
from agent_reach.protocol.names import Page
from agent_reach.protocol.operations import InputAnswer
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.exchange import Query
from agent_reach_hosting.protocol import holds
from agent_reach_registry.console.answer_form import answer_in
from agent_reach_registry.console.edit_form import changes_in
from agent_reach_registry.console.page_request import PageRequest

_PER_STATE = 20
_CALL_WAIT_SEC = 3


class ApprovalsQuery(Query):
    cursor: str | None = None


async def show_inbox(page_request: PageRequest) -> web.Response:
    if page_request.is_approver:
        return await _show_approvals(page_request)

    async def tasks(state: str) -> Page[TaskRecord]:
        return await page_request.get(Page[TaskRecord], "tasks", state=state, limit=_PER_STATE)

    async def calls(state: str) -> Page[CallRecord]:
        return await page_request.get(Page[CallRecord], "calls", state=state, limit=_PER_STATE)

    (asking, held_tasks, stuck, paused), (held_calls, failed, unknown) = await asyncio.gather(
        # A step may have been waiting before its flow was paused.
        asyncio.gather(
            *map(tasks, ("awaiting_input", "awaiting_approval", "needs_human", "paused"))
        ),
        asyncio.gather(*map(calls, ("awaiting_approval", "failed", "unknown"))),
    )
    undecided = holds.undecided(_records(asking, held_tasks, stuck, paused), held_calls.items)
    asked_about = {each.hold.pending.get("call_id") for each in undecided.needs_human if each.hold}
    return page_request.render(
        "inbox.html",
        questions=_oldest_first(undecided.questions),
        more_questions=_older(("tasks", "awaiting_input", asking)),
        approvals=_oldest_first([*undecided.approvals, *held_calls.items]),
        more_approvals=_older(
            ("tasks", "awaiting_approval", held_tasks), ("calls", "awaiting_approval", held_calls)
        ),
        stuck=_oldest_first(undecided.needs_human),
        more_stuck=_older(("tasks", "needs_human", stuck)),
        dead_letters=_oldest_first(
            [each for each in _records(failed, unknown) if each.call_id not in asked_about]
        ),
        more_dead_letters=_older(("calls", "failed", failed), ("calls", "unknown", unknown)),
    )


async def _show_approvals(page_request: PageRequest) -> web.Response:
    cursor = page_request.query(ApprovalsQuery).cursor
    held = await page_request.get(
        Page[CallRecord], "calls", state="awaiting_approval", limit=_PER_STATE, cursor=cursor
    )
    # The list also has the calls that the identity has made itself.
    named = [each for each in held.items if _is_for(page_request, each)]
    return page_request.render("approvals.html", calls=_oldest_first(named), older=held.next)


def _is_for(page_request: PageRequest, call: CallRecord) -> bool:
    own_id = page_request.identity and page_request.identity.id
    by = call.hold.pending.get("by", ()) if call.hold else ()
    return own_id in by or call.identity_id != own_id


async def answer(page_request: PageRequest) -> web.Response:
    form, task_id = page_request.form, page_request.subject
    held = holds.open_in(await page_request.get(TaskRecord, "tasks", task_id))
    if (hold := next((each for each in held if each.hold_id == form.get("hold_id")), None)) is None:
        raise Conflict("hold_over", "this question has been answered, or is no longer asked")
    schema, max_nesting = hold.pending.get("schema"), page_request.settings.limits.max_nesting
    body = InputAnswer(hold.hold_id, answer_in(form, schema, max_nesting))
    await page_request.post(TaskRecord, "tasks", task_id, "answer", body=body)
    return page_request.go_back("answer")


async def decide_task(page_request: PageRequest) -> web.Response:
    action, body = page_request.request.match_info["action"], _verdict(page_request)
    if action == "resolve":
        body |= _finding(page_request) or _resolution(page_request)
    await page_request.post(TaskRecord, "tasks", page_request.subject, action, body=body)
    return page_request.go_back(action)


async def decide_call(page_request: PageRequest) -> web.Response:
    action, body = (
        page_request.request.match_info["action"],
        _verdict(page_request) | _finding(page_request),
    )
    if action == "retry" and page_request.form.get("attempt_count", "").isdecimal():
        body["attempt_count"] = int(page_request.form["attempt_count"])
    if action == "approve" and (changes := await _edits(page_request)):
        body["params"] = changes
    call = await page_request.post(
        CallRecord, "calls", page_request.subject, action, body=body, wait=_CALL_WAIT_SEC
    )
    if action not in ("approve", "retry"):
        return page_request.go_back(action)
    if call.state == "awaiting_approval":
        return page_request.go_back("held" if call.hold else "referred")
    if call.state in OPEN:
        return page_request.go_back("running")
    is_as_edited = "params" in body and call.effect == "applied"
    return page_request.go_back("applied_as_edited" if is_as_edited else call.effect)


async def _edits(page_request: PageRequest) -> dict[str, Any]:
    form = page_request.form
    if "edit_layout" not in form:
        return {}
    hold = (await page_request.get(CallRecord, "calls", page_request.subject)).hold
    if hold is None or hold.hold_id != form.get("hold_id"):
        raise Conflict(
            "hold_over", "this hold has been decided, or has expired; your changes were not used"
        )
    return changes_in(form, hold, page_request.settings.limits.max_nesting)


def _verdict(page_request: PageRequest) -> dict[str, Any]:
    is_denial = page_request.request.match_info["action"] == "deny"
    keys = ("hold_id", "note", "reason") if is_denial else ("hold_id", "note")
    return {key: page_request.form[key] for key in keys if key in page_request.form}


def _finding(page_request: PageRequest) -> dict[str, Any]:
    """What the button that was pressed says of a call."""
    if "same_as" in page_request.form:
        return {"same_as": page_request.form["same_as"]}
    if "applied" not in page_request.form:
        return {}
    if page_request.form["applied"] != "true":
        return {"applied": False}
    has_result = page_request.form.get("result", "").strip()
    return {"applied": True} | ({"result": page_request.json_field("result")} if has_result else {})


def _resolution(page_request: PageRequest) -> dict[str, Any]:
    how = page_request.form.get("how", "")
    if how not in ("output", "tags", "error"):
        raise invalid_field("/how", "choose one of output, tags and error")
    if not (text := page_request.form.get(how, "").strip()):
        raise invalid_field(f"/{how}", "is empty")
    if how == "error":
        return {how: text}
    return {how: page_request.json_field(how) if how == "output" else page_request.list_field(how)}


def _records(*pages: Page[Any]) -> list[Any]:
    return [each for page in pages for each in page.items]


def _oldest_first(records: list[Any]) -> list[Any]:
    """So that a newcomer does not push another's button under the pointer."""
    return sorted(records, key=lambda each: each.hold.expires_at if each.hold else each.created_at)


def _older(*lists: tuple[str, str, Page[Any]]) -> list[tuple[str, str, str]]:
    """The list, state and cursor for each kind that has more than the inbox shows."""
    return [(name, state, page.next) for name, state, page in lists if page.next]
