"""What waits for a person, and the person's decisions."""

import asyncio
from typing import Any, get_args

from aiohttp import web

from agent_reach.protocol.calls import DEAD_LETTERS, OPEN, CallRecord
from agent_reach.protocol.errors import Conflict, invalid_field
from agent_reach.protocol.operations import InputAnswer
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.exchange import Query
from agent_reach_hosting.protocol import holds
from agent_reach_hosting.protocol.inbox import InboxPage, InboxQueue
from agent_reach_registry.console.answer_form import answer_in
from agent_reach_registry.console.bulk_actions import offered_for
from agent_reach_registry.console.edit_form import changes_in
from agent_reach_registry.console.page_request import PageRequest
from agent_reach_registry.console.task_fates import fates_of

_PER_QUEUE = 20
_CALL_WAIT_SEC = 3
_RESOLVED = {"output": "resolve", "tags": "route_again", "error": "fail"}
# The queues that can be dealt with in one go: the kind of record, its filter, and the actions.
_IN_BULK = {
    "needs_human": ("tasks", [("state", "needs_human")], offered_for("tasks", ["needs_human"])),
    "dead_letters": ("calls", [], offered_for("calls", DEAD_LETTERS)),
}


class InboxQuery(Query):
    queue: InboxQueue | None = None  # only that one, from `cursor` on
    cursor: str | None = None


async def show_inbox(page_request: PageRequest) -> web.Response:
    query, is_approver = page_request.query(InboxQuery), page_request.is_approver
    names = ["approvals"] if is_approver else get_args(InboxQueue)

    async def read(queue: str) -> InboxPage:
        return await page_request.get(
            InboxPage,
            "inbox",
            queue,
            as_approver=is_approver or None,
            limit=_PER_QUEUE if query.queue in (None, queue) else 1,  # for its total
            cursor=query.cursor if query.queue == queue else None,
        )

    queues = dict(zip(names, await asyncio.gather(*map(read, names)), strict=True))
    total = sum(each.total for each in queues.values())
    dead = queues["dead_letters"].items if "dead_letters" in queues else []
    fates = await fates_of(page_request, [each.call for each in dead if each.call])
    return page_request.render(
        "inbox.html", query=query, queues=queues, total=total, in_bulk=_IN_BULK, fates=fates
    )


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
    done = next((_RESOLVED[how] for how in _RESOLVED if how in body), action)
    return page_request.go_back(done)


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
    done = _fate(call, is_edited="params" in body) if action in ("approve", "retry") else action
    is_only_approved = (action, done) == ("approve", "not_applied")
    return page_request.go_back("only_approved" if is_only_approved else done)


def _fate(call: CallRecord, *, is_edited: bool) -> str:
    """The notice for a call that a person has let go."""
    if call.state == "awaiting_approval":
        return "held" if call.hold else "referred"
    if call.state in OPEN:
        return "running"
    if call.effect != "applied":
        return call.effect or "not_applied"
    if call.served_by not in (None, call.target_id):
        return "applied_by_fallback"
    return "applied_as_edited" if is_edited else "applied"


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
    result = page_request.json_or_text("result")
    return {"applied": True} if result == "" else {"applied": True, "result": result}


def _resolution(page_request: PageRequest) -> dict[str, Any]:
    how = page_request.form.get("how", "")
    if how not in ("output", "tags", "error"):
        raise invalid_field("/how", "choose one of output, tags and error")
    if not (text := page_request.form.get(how, "").strip()):
        raise invalid_field(f"/{how}", "is empty")
    if how == "tags":
        return {how: page_request.list_field(how)}
    return {how: page_request.json_or_text(how) if how == "output" else text}
