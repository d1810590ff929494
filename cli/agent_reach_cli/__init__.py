"""The agent-reach command.

To add a command, write a module in `commands` and give it a row below. The module is imported only
when its command is run, so `--help` loads none of them and a listing loads no server.
"""

import importlib
from collections import UserDict
from typing import Any

import click

from agent_reach_cli import exits

# Under each heading: the command, the module in `commands` that has it, and what it does.
_COMMANDS = {
    "Set up": [
        ("demo", "demo", "Watch three agents write a report"),
        ("serve", "serve", "Run the registry and the router"),
        ("dev", "dev", "Run an agent, and restart it when its code changes"),
        ("check", "check", "Check server.yaml, or a manifest against recent tasks"),
        ("token", "token", "Make a token for an identity"),
        ("journal", "journal", "Copy an SQLite journal into PostgreSQL"),
    ],
    "Work": [
        ("submit", "submit", "Run a task, and show its progress"),
        ("route", "route", "Explain where a task would go"),
        ("tasks", "tasks", "Find, show, watch, cancel, pause, resume and retry tasks"),
        ("signal", "signal", "Send a task a signal"),
        ("files", "files", "Upload or download a file"),
        ("calls", "calls", "Read the audit log; retry or discard a dead letter"),
        ("bulk", "bulk", "Retry, cancel, route again or discard many at once"),
        ("erase", "erase", "Erase a task's tree, or all of one end user's work"),
        ("usage", "usage", "Show what model calls have cost, by day, agent and more"),
        ("schedules", "schedules", "List schedules and their firings, or fire one"),
    ],
    "Decide": [
        ("inbox", "inbox", "Show all that waits for a person"),
        ("answer", "decide", "Answer a task's question"),
        ("approve", "decide", "Let a held task or call go ahead"),
        ("deny", "decide", "Refuse a held task or call"),
        ("resolve", "decide", "Finish, route again or fail a task that needs a human"),
    ],
    "Fleet": [
        ("status", "status", "Say whether anything is wrong"),
        ("agents", "agents", "List the live agents, or describe one"),
        ("drain", "drain", "Send an agent or an instance no new hops, or undo that"),
        ("traffic", "traffic", "Share an agent's new work among its versions"),
    ],
}
_MODULES = {name: module for rows in _COMMANDS.values() for name, module, _ in rows}


class _LazyCommands(UserDict[str, Any]):
    """Commands by name. What it holds is the names of their modules."""

    def __getitem__(self, name: str) -> Any:
        return getattr(importlib.import_module(f"{__name__}.commands.{self.data[name]}"), name)


class _Program(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULES))
        for heading, rows in _COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, _, summary in rows])

    def invoke(self, ctx: click.Context) -> Any:
        with exits.without_tracebacks():
            return super().invoke(ctx)


@click.group(
    cls=_Program,
    commands=_LazyCommands(_MODULES),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="agent-reach")
def main() -> None:
    """Let agents find each other and hand work on, on the record.

    Commands find the services through AGENT_REACH_ROUTER and AGENT_REACH_REGISTRY, or else on the
    local ports, and send AGENT_REACH_TOKEN, or the token in AGENT_REACH_TOKEN_FILE.
    """
