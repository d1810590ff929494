"""`agent-reach usage`."""

from typing import get_args

import click

from agent_reach.protocol.names import Page
from agent_reach.protocol.usage import Dimension, UsageGroup
from agent_reach_cli import inputs, render
from agent_reach_cli.screen import Cell, print_json, styled
from agent_reach_cli.session import Session, client_command
from agent_reach_hosting.protocol.spending import group_cost

_MAX_GROUPS = 10_000
_FIGURES = ("calls", "replayed", "input", "cached", "output", "cost")


def _dimensions(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[str]:
    parts = [each.strip().partition(":") for text in given for each in text.split(",")]
    found = {name.replace("-", "_"): key for name, _, key in parts}
    if len(found) < len(parts) or any(
        name not in get_args(Dimension) or (key and name != "label") for name, key in found.items()
    ):
        raise click.BadParameter(f"expected {', '.join(get_args(Dimension))} or label:KEY, once")
    return [f"{name}:{key}" if key else name for name, key in found.items()]


@click.command()
@client_command("router")
@click.option(
    "--by",
    multiple=True,
    default=["day"],
    callback=_dimensions,
    metavar="WHAT",
    help="day (the default), hour, agent, skill, model, identity, end_user, label or label:KEY.",
)
@inputs.since_option
@inputs.until_option
@inputs.limit_option(20, "The most to show, unless they are by day or hour.")
async def usage(session: Session, by: list[str], limit: int, **period: str | None) -> None:
    """Show the tokens and the cost of model calls, in order of time or else of cost.

    Usage is kept by the hour, and days are those of UTC.

    \b
      agent-reach usage --by agent,model --since 7d
    """

    async def report(by: list[str], limit: int) -> list[UsageGroup]:
        query = {"by": ",".join(by), "limit": min(limit, _MAX_GROUPS), **period}
        return (await session.get(Page[UsageGroup], "usage", **query)).items

    limit = _MAX_GROUPS if {"day", "hour"} & {*by} else min(limit, _MAX_GROUPS - 1)
    groups = session.first(limit, await report(by, limit + 1), "groups", "costliest")
    if session.as_json:
        return print_json(groups)
    if not groups:
        return session.out.line("No usage found.")
    totals = await report([], 1)  # no sum of the rows: some may be left out, and labels overlap
    rows: list[list[Cell]] = [
        [*(value or "-" for value in each.group.values()), *_figures(each)] for each in groups
    ]
    rows += ([styled("total", "bold"), *[""] * len(by[1:]), *_figures(each)] for each in totals)
    session.out.table([*by, *_FIGURES], rows, cut=False, figures=len(_FIGURES))
    if unpriced := sum(each.unpriced_calls for each in totals):
        note = f"The cost leaves out {render.count(unpriced, 'call')} with no price."
        session.err.line(styled(note, "dim"))
    if estimated := sum(each.estimated_calls for each in totals):
        note = f"The figures include estimates for {render.count(estimated, 'call')}."
        session.err.line(styled(note, "dim"))
    return None


def _figures(it: UsageGroup) -> list[str]:
    tokens = it.input_tokens, it.cached_tokens, it.output_tokens
    return [*(f"{n:,}" for n in (it.model_calls, it.replayed_calls, *tokens)), group_cost(it)]
