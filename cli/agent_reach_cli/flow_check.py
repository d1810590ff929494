"""`agent-reach check` for flows: their steps against the skills that are live now."""

from collections.abc import Iterator, Mapping
from typing import Any

from agent_reach.protocol.tasks import Candidate
from agent_reach_cli import shapes
from agent_reach_cli.session import Session
from agent_reach_cli.shapes import Shape, Unstructured
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings.flows import Flow, Work

Skill = dict[str, Any]
Offers = Mapping[Work, list[Skill]]


async def warnings(session: Session, settings: Settings) -> list[str]:
    steps = [step for flow in settings.flows for step in flow.steps]
    works = {work for step in steps for work in (step, step.compensate) if work and work.is_subtask}
    offers = {work: await _skills(session, work) for work in works}
    return [each for flow in settings.flows for each in _about(flow, offers, settings)]


async def _skills(session: Session, work: Work) -> list[Skill]:
    """A skill's id is also one of its tags."""
    found: list[Skill] = []
    if tags := [*work.tags, *filter(None, [work.skill_id])]:
        own = await session.items(Candidate, "candidates", tag=tags)
        found += (each.skill for each in own if work.skill_id in (None, each.skill["skill_id"]))
    if work.fallback_tags:
        others = await session.items(Candidate, "candidates", tag=work.fallback_tags)
        found += (each.skill for each in others)
    return found


def _about(flow: Flow, offers: Offers, settings: Settings) -> Iterator[str]:
    given, outputs = shapes.of_schema(flow.input_schema), {}
    for step in flow.steps:
        is_known = step.is_subtask and not step.for_each and not _is_by_intent(step, offers)
        skills = offers[step] if is_known else []
        outputs[step.id] = shapes.of_any([shapes.of_schema(s["output_schema"]) for s in skills])
    anything = dict.fromkeys(("item", "context"), Unstructured.ANYTHING)
    scope = shapes.of_fields({"input": given, "steps": shapes.of_fields(outputs), **anything})
    for step in flow.steps:
        where = f"flow {flow.id}, step {step.id}"
        handed = ("the input", given)
        if len(step.needs) == 1:
            handed = (f"the output of {step.needs[0]}", outputs[step.needs[0]])
        for name, work, (source, shape) in (
            (where, step, handed),
            (f"{where}, compensate", step.compensate, ("the step's output", outputs[step.id])),
        ):
            if work is None or work.wait:
                continue
            if expression := work.call.params if work.call else work.payload:
                source, shape = f"`{expression}`", shapes.of_expression(expression, scope)
            elif work.call:
                source, shape = "a call without `params`", Unstructured.NOTHING
            elif step.for_each:
                shape = Unstructured.ANYTHING
            if fault := _fault(work, source, shape, offers, settings):
                yield f"{name}: {fault}"


def _is_by_intent(work: Work, offers: Offers) -> bool:
    """Then who gets it is known only once there is a payload."""
    return bool(work.intent and not work.skill_id and not (work.tags and offers[work]))


def _fault(work: Work, source: str, shape: Shape, offers: Offers, settings: Settings) -> str | None:
    if call := work.call:
        action = (settings.targets_by_id[call.target].actions or {}).get(call.action or "")
        takers = [(f"{call.target}:{call.action}", action and action.params_schema)]
    elif _is_by_intent(work, offers):
        return None
    elif not (takers := [(each["skill_id"], each["input_schema"]) for each in offers[work]]):
        return f"no live skill fits {work.summary.removeprefix('task ')}"
    gaps = [(name, shapes.lacking(shape, schema)) for name, schema in takers]
    name, fields = min(gaps, key=lambda gap: len(gap[1]))
    return f"{name} requires {', '.join(fields)}, which {source} lacks" if fields else None
