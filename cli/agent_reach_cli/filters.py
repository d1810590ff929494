"""The options that find tasks or calls, for a list, its causes or a bulk action."""

from typing import Any, get_args

import click

from agent_reach.protocol.calls import CallState
from agent_reach.protocol.search import Causes
from agent_reach.protocol.tasks import State
from agent_reach_cli import inputs, render
from agent_reach_cli.screen import Screen, styled


def _states(kind: Any) -> Any:
    choice, hint = click.Choice(get_args(kind)), "Such as failed. It may be repeated."
    return click.option("--state", type=choice, multiple=True, metavar="STATE", help=hint)


_shared = inputs.together(
    click.option("-s", "--search", "q", metavar="WORDS", help="Words in it, or its id's start."),
    click.option("--root", "root_task_id", metavar="ID", help="Those in this task's tree."),
    click.option("--identity", "identity_id", metavar="ID", help="Those that this identity made."),
    click.option("--cause", metavar="CAUSE", help="Those of one group that `causes` shows."),
    inputs.since_option,
    inputs.until_option,
)
of_tasks = inputs.together(
    _states(State),
    click.option("--agent", "agent_id", metavar="ID", help="Those that this agent worked on."),
    click.option("--tag", multiple=True, metavar="TAG", help="Those that asked for this tag."),
    click.option("--parent", "parent_task_id", metavar="ID", help="The sub-tasks of this task."),
    click.option("--schedule", "schedule_id", metavar="ID", help="Those that this schedule fired."),
    inputs.origin_options,
    _shared,
)
of_calls = inputs.together(
    _states(CallState),
    click.option("--target", "target_id", metavar="ID", help="Those to this target."),
    click.option("--action", "call_action", metavar="NAME", help="Those to this action."),
    click.option("--task", "task_id", metavar="ID", help="Those made for this task."),
    _shared,
)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """By the names that the router knows."""
    named = dict(options)
    named["label"] = tuple(render.labels(named.pop("labels", None) or {}))
    named["action"] = named.pop("call_action", None)
    return {name: value for name, value in named.items() if value not in (None, ())}


def show_causes(screen: Screen, causes: Causes) -> None:
    if not causes.items:
        among = "" if causes.is_complete else " among the newest records; narrow the filters"
        return screen.line(f"No failures found{among}.")
    rows = (
        (it.cause, str(it.count), render.age(it.last_at), f"{it.where}: {it.code}: {it.pattern}")
        for it in causes.items
    )
    screen.table(["cause", "count", "last", "what"], rows)
    of = "" if causes.is_complete else f"Of the newest {causes.total:,} failures. "
    return screen.line(styled(f"{of}To list a group, give the same filters and --cause.", "dim"))
