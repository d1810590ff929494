"""Submit a task from a form, or only ask where it would go."""

import heapq
from typing import Any

import msgspec
from aiohttp import web
from msgspec.structs import asdict

from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError, Conflict, invalid_field
from agent_reach.protocol.tasks import Decision, Task, TaskRecord
from agent_reach_hosting.exchange import Query
from agent_reach_hosting.settings.targets import REDACTED
from agent_reach_registry.console.formats import json_text
from agent_reach_registry.console.outline import starter
from agent_reach_registry.console.page_request import PageRequest, address, convert
from agent_reach_registry.registry import Registry

_MAX_SUGGESTIONS = 40
_LINES = "skill_id", "flow", "intent", "policy", "affinity_key", "zone", "priority", "timeout_sec"


class TryQuery(Query):
    skill_id: str = ""
    flow: str = ""
    like: str = ""  # a task to edit and send again


class TryPage:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def show_form(self, page_request: PageRequest) -> web.Response:
        snapshot, query = self._registry.catalog.snapshot, page_request.query(TryQuery)
        if query.like:
            task = await page_request.get(TaskRecord, "tasks", query.like)
            if task.erased:
                raise Conflict("erased", "this task has been erased, so there is nothing to edit")
            return self._render(page_request, _typed_from(task.request) | {"like": query.like})
        payload: Any = {}
        if digest := self._input_schemas().get(query.skill_id):
            payload = starter(codec.from_json(snapshot.schemas[digest].encode(), object))
        elif flow := page_request.settings.flows_by_id.get(query.flow):
            payload = starter(flow.input_schema)
        return self._render(page_request, asdict(query) | {"payload": json_text(payload)})

    async def submit(self, page_request: PageRequest) -> web.Response:
        try:
            task = _task_of(page_request)
            if page_request.form.get("do") == "submit":
                record = await page_request.post(TaskRecord, "tasks", body=task, wait=0)
                return page_request.redirect(address("tasks", record.task_id, done="submit"))
            return self._render(
                page_request,
                page_request.form,
                await page_request.post(Decision, "route", body=task),
            )
        except AgentReachError as error:
            return self._render(page_request, page_request.form, error=error)

    def _render(
        self,
        page_request: PageRequest,
        typed: dict[str, str],
        decision: Decision | None = None,
        error: AgentReachError | None = None,
    ) -> web.Response:
        return page_request.render(
            "try.html",
            error.status if error else 200,
            typed=typed,
            decision=decision,
            error=error,
            skill_ids=heapq.nsmallest(_MAX_SUGGESTIONS, self._input_schemas()),
            flow_ids=heapq.nsmallest(_MAX_SUGGESTIONS, page_request.settings.flows_by_id),
        )

    def _input_schemas(self) -> dict[str, str]:
        """Their digests, by skill_id. The version with the largest share speaks for the rest."""
        snapshot = self._registry.catalog.snapshot
        manifests = sorted((it.manifest for it in snapshot.instances.values()), key=snapshot.share)
        return {skill.skill_id: skill.input_schema for each in manifests for skill in each.skills}


def _typed_from(request: Task) -> dict[str, str]:
    """The form that would send it again, now."""
    fields = msgspec.to_builtins(msgspec.structs.replace(request, task_id=None, start_at=None))
    lines = [name for name in _LINES if name in fields and "\n" not in str(fields[name])]
    typed = {name: str(fields.pop(name)) for name in lines}
    typed["payload"] = json_text(fields.pop("payload", {}))
    if "context" in fields:
        typed["context"] = json_text(fields.pop("context"))
    if not any("," in tag for tag in request.tags):
        typed["tags"] = ", ".join(fields.pop("tags", ()))
    return typed | {"others": json_text(fields)} if fields else typed


def _task_of(page_request: PageRequest) -> Task:
    typed = {name: text.strip() for name, text in page_request.form.items() if text.strip()}
    fields = page_request.json_field("others") if "others" in typed else {}
    if not isinstance(fields, dict):
        raise invalid_field("/others", "must be an object")
    fields |= {name: typed[name] for name in typed.keys() & {*_LINES, "task_id"}}
    for name in typed.keys() & {"payload", "context"}:
        if "like" in typed and REDACTED in typed[name]:
            raise invalid_field(f"/{name}", f"has {REDACTED} in place of a value; type that in")
        fields[name] = page_request.json_field(name)
    if "tags" in typed:
        fields["tags"] = page_request.list_field("tags")
    return convert(fields, Task)
