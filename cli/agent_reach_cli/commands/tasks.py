"""`agent-reach tasks`."""

from collections.abc import Mapping, Sequence
from typing import Any

import click
import msgspec

from agent_reach.protocol.names import new_id
from agent_reach.protocol.search import Causes
from agent_reach.protocol.tasks import Attempt, Event, Retry, TaskRecord
from agent_reach_cli import filters, following, history, inputs, render, views
from agent_reach_cli.exits import Exit
from agent_reach_cli.screen import Screen, print_json, styled
from agent_reach_cli.session import Session, client_command
from agent_reach_hosting.protocol.interventions import TaskIntervention
from agent_reach_hosting.protocol.waiting import RETURNED, has_returned

_MAX_EVENTS = 40
_MAX_FAILED_SUBTASKS = 3

_task_id = click.argument("task_id")


@click.group(cls=inputs.ListsByDefault)
def tasks() -> None:
    """Look at tasks and steer them. With no command, list them."""


@tasks.command("list")
@client_command("router")
@filters.of_tasks
@inputs.limit_option(20)
async def list_tasks(session: Session, limit: int, **options: Any) -> None:
    """List tasks, newest first."""
    found = await session.items(TaskRecord, "tasks", limit=limit + 1, **filters.given(options))
    session.answer(session.first(limit, found, "tasks"), _table)


@tasks.command()
@client_command("router")
@filters.of_tasks
async def causes(session: Session, **options: Any) -> None:
    """Group failed tasks by cause."""
    found = await session.get(Causes, "causes", "tasks", **filters.given(options))
    session.answer(found, filters.show_causes)


@tasks.command()
@client_command("router")
@_task_id
@click.option("--full", is_flag=True, help="Cut no value and no timeline short.")
async def show(session: Session, task_id: str, full: bool) -> None:
    """Show a task's timeline, hops or steps, and tracebacks."""
    task = await session.get(TaskRecord, "tasks", task_id)
    events, screen = await history.events(session, task_id), session.out
    done = await session.items(TaskIntervention, "tasks", task_id, "interventions")
    if session.as_json:
        return print_json(msgspec.to_builtins(task) | {"events": events, "interventions": done})
    _facts(screen, task)
    views.interventions(screen, done, task_id)
    views.value(screen, "Payload", task.request.payload, whole=full)
    if full:
        views.value(screen, "Context", task.context)
    _timeline(screen, task, events, full)
    if task.attempts:
        screen.heading("Hops")
        views.attempts(screen, task.attempts)
    if task.steps:
        screen.heading("Steps")
        views.steps(screen, task.steps)
    if task.state == "succeeded" or has_returned(task):
        views.value(screen, "Output", task.output, whole=full)
    elif views.is_over_budget(task) and task.output is not None:
        views.value(screen, "Partial output", task.output, whole=full)
    # What went wrong comes last, where it is still on the screen.
    _failures(screen, task, events, await history.payloads(session, task, events), full)
    if task.state != "succeeded":
        await _failed_subtasks(session, task, full)
    if task.reasons:
        screen.heading("Why no agent fits")
        views.reasons(screen, task.reasons)
    if task.hold or task.holds:
        screen.heading("On hold")
        views.next_step(screen, task)
    if task.waiting_for:
        screen.heading("Waiting")
        views.waiting(screen, task)
    views.new_budget(screen, task)


@tasks.command()
@client_command("router")
@_task_id
@following.options
async def watch(session: Session, task_id: str, wait_sec: float | None, quiet: bool) -> Exit:
    """Follow a task, and end as `submit` would."""
    task = await session.get(TaskRecord, "tasks", task_id)
    return await following.task(session, task, wait_sec, quiet)


@tasks.command()
@client_command("router")
@_task_id
@following.options
@click.option("--again", is_flag=True, help="Even if an earlier retry is open or has succeeded.")
@click.option(
    "--fresh", is_flag=True, help="Run kept steps and model calls again. Calls never are."
)
@inputs.budget_options
async def retry(
    session: Session,
    task_id: str,
    wait_sec: float | None,
    quiet: bool,
    again: bool,
    fresh: bool,
    **options: Any,
) -> Exit:
    """Start a new task from the hop that failed, and follow it.

    A budget is a new total, so what has been spent counts against it.
    """
    body = Retry(new_id(), again, fresh)
    if limits := inputs.take_limits(options):
        old = await session.get(TaskRecord, "tasks", task_id)
        body.budget = inputs.amended(old.request.budget, limits)
    task = await session.post(TaskRecord, "tasks", task_id, "retry", body=body, wait=0)
    return await following.task(session, task, wait_sec, quiet)


@tasks.command()
@client_command("router")
@_task_id
async def cancel(session: Session, task_id: str) -> None:
    """Stop a task and its sub-tasks."""
    session.answer(await session.post(TaskRecord, "tasks", task_id, "cancel"), views.title)


@tasks.command()
@client_command("router")
@_task_id
async def pause(session: Session, task_id: str) -> None:
    """Hold a task before its next hop."""
    task = await session.post(TaskRecord, "tasks", task_id, "pause")
    session.answer(task, views.title)
    if task.state != "paused":
        session.err.line("It will pause before its next hop, if it has one.")


@tasks.command()
@client_command("router")
@_task_id
async def resume(session: Session, task_id: str) -> None:
    """Let a paused task go on."""
    session.answer(await session.post(TaskRecord, "tasks", task_id, "resume"), views.title)


def _table(screen: Screen, found: list[TaskRecord]) -> None:
    if not found:
        return screen.line("No tasks found. `agent-reach submit` runs one.")
    return screen.table(
        ["task", "state", "age", "took", "what"],
        (
            (t.task_id, render.state(t.state), render.age(t.created_at), _took(t), _summary(t))
            for t in found
        ),
    )


def _summary(task: TaskRecord) -> str:
    cause = task.error or task.waiting_for
    why = task.hold.reason if task.hold else cause.detail if cause else ""
    if task.waiting_for and task.waiting_for.until:
        why += f", until {render.local(task.waiting_for.until)}"
    return ": ".join(filter(None, (render.wanted(task.request), why)))


def _took(task: TaskRecord) -> str:
    return render.took(task.created_at, task.finished_at)


def _facts(screen: Screen, task: TaskRecord) -> None:
    views.title(screen, task)
    screen.fields(
        [
            ("note", RETURNED if has_returned(task) else None),
            ("error", render.error(task.error)),
            ("asked for", render.wanted(task.request)),
            ("goal", task.context.get("goal")),
            ("caller", task.identity_id),
            ("on behalf of", task.request.on_behalf_of),
            ("session", task.request.session_id),
            ("labels", ", ".join(render.labels(task.request.labels))),
            ("created", render.when(task.created_at)),
            ("took", _took(task)),
            *views.usage_fields(task),
            ("parent", task.parent_task_id),
            ("schedule", task.schedule_id),
            ("retry of", task.retry_of),
            ("retried as", task.retried_as),
            ("erased", render.erased(task)),
        ]
    )


def _timeline(screen: Screen, task: TaskRecord, events: Sequence[Event], full: bool) -> None:
    screen.heading("Timeline")
    if not full and (hidden := len(events) - _MAX_EVENTS) > 0:
        screen.line(styled(f"  … ({render.count(hidden, 'earlier event')}; see --full)", "dim"))
        events = events[hidden:]
    for event in events:
        views.event(screen, event, task.created_at, whole=full, hops=not task.request.flow)


async def _failed_subtasks(session: Session, task: TaskRecord, full: bool) -> None:
    """A step's traceback is on the timeline of its sub-task."""
    query: dict[str, Any] = {"parent_task_id": task.task_id, "state": "failed"}
    found = await session.items(TaskRecord, "tasks", limit=_MAX_FAILED_SUBTASKS + 1, **query)
    if len(found) > _MAX_FAILED_SUBTASKS:
        session.out.heading("More sub-tasks failed than are shown below; `tasks --parent` has all.")
    for each in reversed(found[:_MAX_FAILED_SUBTASKS]):
        events = await history.events(session, each.task_id)
        views.title(session.out, each)
        views.value(session.out, "Its payload", each.request.payload, whole=full)
        _failures(session.out, each, events, await history.payloads(session, each, events), full)


def _failures(
    screen: Screen,
    task: TaskRecord,
    events: Sequence[Event],
    payloads: Mapping[int, Any],
    full: bool,
) -> None:
    """Attempts that failed alike are told once. Those of a hop that was then done are no news."""
    tracebacks = {
        (event.hop, event.attempt): event.data.get("traceback")
        for event in events
        if event.type == "attempt_finished"
    }
    alike: dict[tuple[int, str, str, str], list[Attempt]] = {}
    done = {each.hop for each in task.attempts if each.status in ("done", "handoff")}
    for each in task.attempts:
        if each.status in ("failed", "timed_out") and (full or each.hop not in done):
            story = tracebacks.get((each.hop, each.attempt)) or render.error(each.error)
            alike.setdefault((each.hop, each.agent_id, each.skill_id, story), []).append(each)
    given = {1}  # the first hop's payload is the task's, shown above
    for (hop, agent_id, skill_id, story), attempts in alike.items():
        if hop in payloads and hop not in given:
            given.add(hop)
            views.value(screen, f"Payload of hop {hop}", payloads[hop], whole=full)
        times = render.count(len(attempts), "attempt")
        what = f"{agent_id} running {skill_id}, {times}"
        if hop in done:
            screen.heading(f"Hop {hop} was done after failing: {what}")
        else:
            screen.heading(styled(f"Hop {hop} failed: {what}", "red"))
        screen.quote(story)
