"""`agent-reach agents`."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from statistics import fmean
from typing import Any

import click
from rich.text import Text

from agent_reach_cli import render
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.screen import Screen
from agent_reach_cli.session import Session, client_command
from agent_reach_hosting.protocol.versions import UNVERSIONED

Instance = dict[str, Any]  # as the registry lists it


@click.command()
@client_command("registry")
@click.argument("agent_id", required=False)
@click.option("--tag", multiple=True, metavar="TAG", help="Those that have this tag.")
async def agents(session: Session, agent_id: str | None, tag: tuple[str, ...]) -> None:
    """List the live agents, or one agent's instances and skills.

    With --json there is one item for each instance, schemas included.
    """
    found = await session.items(Instance, "agents", tag=tag)
    if agent_id is None:
        return session.answer(found, _fleet)
    if not (own := [each for each in found if each["agent_id"] == agent_id]):
        raise CommandError(
            Exit.REFUSED, f"there is no live agent {agent_id}{' with that tag' * bool(tag)}"
        )
    return session.answer(own, _agent)


def _fleet(screen: Screen, found: list[Instance]) -> None:
    if not found:
        return screen.line("No agents found. `agent-reach demo` starts three.")
    replicas = [list(group) for _, group in groupby(found, lambda each: each["agent_id"])]
    has_versions = any("version" in each for each in found)
    return screen.table(
        ["agent", *["versions"] * has_versions, "instances", "health", "load", "skills"],
        (
            (
                group[0]["agent_id"],
                *[", ".join(_versions(group))] * has_versions,
                _states(group),
                f"{fmean(each['health_score'] for each in group):.2f}",
                _load(group),
                ", ".join(_skills(group)),
            )
            for group in replicas
        ),
    )


def _states(group: list[Instance]) -> Text:
    counts = sorted(Counter(each["state"] for each in group).items())
    return Text(", ").join(Text.assemble(f"{n} ", render.state(word)) for word, n in counts)


def _versions(group: list[Instance]) -> list[str]:
    return sorted({each.get("version", UNVERSIONED) for each in group})


def _skills(group: list[Instance]) -> dict[str, dict[str, Any]]:
    return {skill["skill_id"]: skill for each in group for skill in each["skills"]}


def _agent(screen: Screen, group: list[Instance]) -> None:
    first, has_versions = group[0], any("version" in each for each in group)
    screen.heading(f"Agent {first['agent_id']}")
    screen.fields([("name", first["display_name"]), ("tags", ", ".join(first["tags"]))])
    report = first["report"] or {}
    screen.fields([("fault", report.get("fault"))])
    screen.fields([("warning", each) for each in report.get("warnings", ())])
    screen.gap()
    screen.table(
        ["instance", *["version"] * has_versions, "state", "health", "load", "endpoint"],
        (
            (
                each["instance_id"],
                *_versions([each]) * has_versions,
                render.state(each["state"]),
                f"{each['health_score']:.2f}",
                _load([each]),
                each["runtime"]["endpoint"],
            )
            for each in group
        ),
        cut=False,
    )
    for skill_id, skill, only_in in _variants(group):
        marks = [mark for mark in ("approval_required", "at_most_once") if skill[mark]]
        screen.heading(f"Skill {skill_id}" + (f", in version {only_in}" if only_in else ""))
        screen.fields(
            [
                ("does", skill["description"]),
                ("tags", ", ".join(skill["tags"])),
                ("takes", _shape(skill["input_schema"])),
                ("gives", _shape(skill["output_schema"])),
                ("marked", ", ".join(marks)),
            ]
        )


def _variants(group: list[Instance]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each form of each skill, with the versions that have it unless all do."""
    by_version = {
        version: _skills([each for each in group if _versions([each]) == [version]])
        for version in _versions(group)
    }
    for skill_id in _skills(group):
        forms = {version: own[skill_id] for version, own in by_version.items() if skill_id in own}
        for version, skill in forms.items():
            alike = [each for each in forms if forms[each] == skill]
            if version == alike[0]:
                yield skill_id, skill, ", ".join(alike) if len(alike) < len(by_version) else ""


def _shape(schema: Any) -> str:
    """A schema's top level, as a signature. `?` marks a field that may be left out."""
    if isinstance(schema, dict) and (fields := schema.get("properties")):
        required = schema.get("required", [])
        return ", ".join(
            f"{name}{'?' * (name not in required)}: {_kind(each)}" for name, each in fields.items()
        )
    return _kind(schema)


def _kind(schema: Any) -> str:
    match schema:
        case {"$ref": str(reference)}:
            return reference.rpartition("/")[2]
        case {"enum": list(values)}:
            return " | ".join(map(render.brief, values))
        case {"anyOf": list(choices)} | {"oneOf": list(choices)}:
            return " | ".join(map(_kind, choices))
        case {"type": str(name)}:
            return name
        case {"type": list(names)}:
            return " | ".join(names)
    return "nothing" if schema is False else "any"


def _load(group: list[Instance]) -> str:
    """That of a peer's instance is known only at the peer."""
    levels = [each["load_level"] for each in group if each["load_level"] is not None]
    return f"{fmean(levels):.0%}" if levels else "-"
