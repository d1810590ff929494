"""`agent-reach route`."""

from typing import Any

import click

from agent_reach.protocol.tasks import Decision
from agent_reach_cli import inputs, render, views
from agent_reach_cli.exits import Exit
from agent_reach_cli.screen import Screen
from agent_reach_cli.session import Session, client_command


@click.command()
@client_command("router")
@inputs.task_options
async def route(session: Session, **fields: Any) -> Exit:
    """Explain where a task would go, without running it.

    The exit code is 1 if no agent fits, or if the one that does cannot be reached.
    """
    decision = await session.post(Decision, "route", body=inputs.task_from(**fields))
    session.answer(decision, _show)
    return Exit.OK if _state(decision) == "routed" else Exit.FAILED


def _state(decision: Decision) -> str:
    codes = (each.code for each in decision.reasons)
    return next((it for it in codes if it in ("unreachable", "not_connected")), decision.state)


def _show(screen: Screen, decision: Decision) -> None:
    screen.fields(
        [
            ("state", render.state(_state(decision))),
            ("agent", decision.agent_id),
            ("version", decision.version),
            ("skill", decision.skill_id),
            ("instance", decision.instance_id),
            ("matched by", decision.matched_by),
            ("score", None if decision.score is None else f"{decision.score:.2f}"),
        ]
    )
    if decision.reasons:
        screen.heading("Ruled out" if _state(decision) == "routed" else "Why")
        views.reasons(screen, decision.reasons)
