"""`agent-reach check --manifest`: new schemas against what an agent was really sent, and sent."""

from collections.abc import AsyncIterator
from typing import Any, Literal, NamedTuple

import jsonschema_rs
from msgspec import Struct

from agent_reach.protocol.errors import FieldError
from agent_reach.protocol.manifest import JsonSchema, Skill
from agent_reach.protocol.names import Name
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_cli import history, inputs, render
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.screen import Screen, styled
from agent_reach_cli.session import Session
from agent_reach_hosting.schemas import Schema, field_error, shorten

Side = Literal["payload", "output"]
Schemas = dict[tuple[str, Side], Schema]

_EXAMPLES = 3


class _Offered(Struct):
    """The part of a manifest that matters here. Before a deploy, there may be no `runtime` yet."""

    agent_id: Name
    skills: list[Skill[JsonSchema]]


class _Sample(NamedTuple):
    hop: int
    skill_id: str
    side: Side
    value: Any


class Refusal(Struct):
    task_id: str
    hop: int
    skill_id: str
    side: Side
    errors: list[FieldError]


class CompatibilityReport(Struct):
    agent_id: str
    tasks: int = 0
    payloads: int = 0
    outputs: int = 0
    refusals: list[Refusal] = []
    untried_skills: list[str] = []


async def check(session: Session, file: str, since: str | None, limit: int) -> Exit:
    manifest = inputs.shaped(inputs.read_json(file), _Offered, file)
    schemas, agent_id = _compile(manifest, file), manifest.agent_id
    tasks = await session.items(TaskRecord, "tasks", agent_id=agent_id, since=since, limit=limit)
    report, tried = CompatibilityReport(agent_id, len(tasks)), set()
    for task in tasks:
        async for hop, skill_id, side, value in _samples(session, task, agent_id):
            tried.add(skill_id)
            report.payloads += side == "payload"
            report.outputs += side == "output"
            if schema := schemas.get((skill_id, side)):
                errors = schema.errors(value)
            else:
                errors = [FieldError("", "the manifest lacks this skill")] * (side == "payload")
            if errors:
                report.refusals.append(Refusal(task.task_id, hop, skill_id, side, errors))
    report.untried_skills = [s.skill_id for s in manifest.skills if s.skill_id not in tried]
    session.answer(report, _show)
    return Exit.FAILED if report.refusals else Exit.OK


def _compile(manifest: _Offered, file: str) -> Schemas:
    schemas: Schemas = {}
    for index, skill in enumerate(manifest.skills):
        where = f"{file}: /skills/{index}"
        if (skill.skill_id, "payload") in schemas:
            raise CommandError(Exit.USAGE, f"{where}/skill_id: {skill.skill_id} is given twice")
        schemas[skill.skill_id, "payload"] = _schema(skill.input_schema, f"{where}/input_schema")
        schemas[skill.skill_id, "output"] = _schema(skill.output_schema, f"{where}/output_schema")
    return schemas


def _schema(document: JsonSchema, where: str) -> Schema:
    try:
        return Schema(document)
    except jsonschema_rs.ValidationError as error:
        fault = field_error(error)
        raise CommandError(Exit.USAGE, f"{where}{fault.pointer}: {fault.detail}") from None
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise CommandError(Exit.USAGE, f"{where}: {shorten(str(error))}") from None


async def _samples(session: Session, task: TaskRecord, agent_id: str) -> AsyncIterator[_Sample]:
    """One payload for each hop and skill, however many attempts it took."""
    own = {
        (each.hop, each.skill_id): each
        for each in task.attempts
        # A retry's record begins with the hops of the task that it retries.
        if each.agent_id == agent_id and not (task.retry_of and each.started_at < task.created_at)
    }
    is_chain = any(hop > 1 for hop, _ in own)
    timeline = await history.events(session, task.task_id) if is_chain else []
    payloads = await history.payloads(session, task, timeline)
    for (hop, skill_id), attempt in own.items():
        if hop in payloads:
            yield _Sample(hop, skill_id, "payload", payloads[hop])
        # A handoff may have no output at all, which is recorded as null.
        if attempt.status == "done" or attempt.output is not None:
            yield _Sample(hop, skill_id, "output", attempt.output)


def _show(screen: Screen, report: CompatibilityReport) -> None:
    if not report.tasks:
        screen.line(
            styled(f"Nothing was checked: no task of {report.agent_id} was found.", "yellow")
        )
        screen.line("Only an operator's token sees other identities' tasks.")
        return
    by_field: dict[tuple[str, Side, str], list[tuple[Refusal, str]]] = {}
    for refusal in report.refusals:
        for pointer, detail in {e.pointer: e.detail for e in refusal.errors}.items():
            key = refusal.skill_id, refusal.side, pointer
            by_field.setdefault(key, []).append((refusal, detail))
    for (skill_id, side, pointer), found in by_field.items():
        at = f" at {pointer}" if pointer else ""
        screen.heading(f"{skill_id}: {render.count(len(found), side)} refused{at}")
        for refusal, detail in found[:_EXAMPLES]:
            screen.hanging([f"  {refusal.task_id}  hop {refusal.hop}  "], detail)
        if len(found) > _EXAMPLES:
            screen.line(styled(f"  and {len(found) - _EXAMPLES} more, which --json lists", "dim"))
    screen.gap()
    payloads = render.count(report.payloads, "payload")
    outputs, tasks = render.count(report.outputs, "output"), render.count(report.tasks, "task")
    refused = len(report.refusals)
    verdict = styled(f"{refused} refused", "red") if refused else styled("all fit", "green")
    screen.line(f"Checked {payloads} and {outputs} from {tasks}: ", verdict, ".")
    if report.untried_skills:
        screen.hanging(["Nothing is recorded for: "], ", ".join(report.untried_skills))
