"""Submitting a message's task: once for each messageId, and with its quoted values read."""

import contextlib

from a2a.types import Message
from a2a.utils.errors import InvalidParamsError
from msgspec.structs import replace

from agent_reach.protocol.errors import AgentReachError, InvalidRequest
from agent_reach.protocol.tasks import Task, TaskRecord
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.schemas import Schema
from agent_reach_hosting.settings import allows
from agent_reach_router.api.a2a import files
from agent_reach_router.api.a2a.messages import identified
from agent_reach_router.api.arguments import has_quoted, unquoted
from agent_reach_router.api.submissions import Submissions
from agent_reach_router.api.tool_catalog import ToolCatalog
from agent_reach_router.journal import task_reads
from agent_reach_router.tasks import requests, routing
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.store import message_label


async def submit(
    task: Task, message: Message, tasks: Submissions, catalog: ToolCatalog, exchange: Exchange
) -> tuple[TaskRecord, bool]:
    """Also says whether the task is new."""
    store, sender = tasks.engine.store, exchange.identity.id
    if attached := await files.take(message, exchange.identity, store.files):
        task = replace(task, payload={} if task.payload == {"text": ""} else task.payload)
        schemas = await _input_schemas(task, tasks.engine, catalog, exchange, whoever_fits=True)
        task = replace(task, payload=files.placed(attached, task.payload, schemas))
    if known := await store.find(identified(task, message, sender, task).task_id):
        return known.record, False  # it was first sent before the journal was upgraded
    task = identified(await _unquoted(task, tasks.engine, catalog, exchange), message, sender)
    # Under another contextId, its first task has another id.
    where = task_reads.TaskFilter(sender, labels=[message_label(task.task_id or "")])
    if earlier := (await store.journal.read(task_reads.page(where, 1)))[0]:
        task = replace(task, task_id=earlier[0])
    try:
        return await tasks.submit(task, exchange, exchange.traceparent())
    except InvalidRequest as refusal:
        if refusal.code != "task_id_reused":
            raise
        raise InvalidParamsError(
            f"this messageId has started the task {task.task_id}, with other content. "
            "Get that task, or give a new message a new messageId",
            {"code": "message_id_reused", "task_id": task.task_id or ""},
        ) from None


async def _unquoted(task: Task, engine: Engine, catalog: ToolCatalog, exchange: Exchange) -> Task:
    max_nesting = exchange.settings.limits.max_nesting
    if not has_quoted(task.payload, max_nesting):
        return task
    schemas = await _input_schemas(task, engine, catalog, exchange)
    readings = [(each, unquoted(task.payload, each.document, max_nesting)) for each in schemas]
    fitting = [payload for schema, payload in readings if schema.accepts(payload)]
    return replace(task, payload=fitting[0]) if fitting and task.payload not in fitting else task


async def _input_schemas(
    task: Task,
    engine: Engine,
    catalog: ToolCatalog,
    exchange: Exchange,
    *,
    whoever_fits: bool = False,
) -> list[Schema]:
    """Where tags or words choose the skill, a trial placement shows which refuse the payload."""
    settings, may_use = exchange.settings, exchange.identity.may_use
    requests.check_task(task, settings)
    if task.flow:
        flows = (each for each in settings.flows if each.id == task.flow)
        return [each.schema for each in flows if each.schema and allows(may_use, each.id)]
    skill_ids = {task.skill_id}
    if not task.skill_id:
        with contextlib.suppress(AgentReachError):  # then the task itself will say what is wrong
            decision = await engine.decide(routing.for_new(task, may_use, settings))
            skill_ids = {it.skill_id for it in decision.reasons if it.code == "schema_mismatch"}
            skill_ids |= {decision.skill_id} if whoever_fits else set()
    usable = sorted(each for each in skill_ids if each and allows(may_use, each))
    return [schema for each in usable for schema in await catalog.skill_schemas(each)]
