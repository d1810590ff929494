"""`agent-reach agents`."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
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

_STATES = "unreachable", "not_connected", "down", "failing", "late", "alive", "drained", "gone"
_ADVICE = 'if routers cannot dial it, it can dial them, with transport="connect"'


@click.command()
@client_command("registry")
@click.argument("agent_id", required=False)
@click.option("--tag", multiple=True, metavar="TAG", help="Those that have this tag.")
@click.option("--state", type=click.Choice(_STATES), help="The instances in this state.")
async def agents(
    session: Session, agent_id: str | None, tag: tuple[str, ...], state: str | None
) -> None:
    """List the live agents, those in trouble first, or one agent's instances and skills.

    With --json there is one item for each instance, schemas included.
    """
    found = await session.items(Instance, "agents", tag=tag, state=state)
    if agent_id is None:
        return session.answer(found, _gone if state == "gone" else _filtered if state else _fleet)
    own = [each for each in found if each["agent_id"] == agent_id]
    if not own and not state:
        gone = await session.items(Instance, "agents", tag=tag, state="gone")
        if last := [each for each in gone if each["agent_id"] == agent_id]:
            why = _ailment(max(last, key=lambda each: each["gone"]["at"]))
            raise CommandError(Exit.REFUSED, f"there is no live agent {agent_id}: {why}")
    if not own:
        raise CommandError(
            Exit.REFUSED,
            f"there is no {state or 'live'} agent {agent_id}{' with that tag' * bool(tag)}",
        )
    return session.answer(own, _gone if state == "gone" else _agent)


def _filtered(screen: Screen, found: list[Instance]) -> None:
    return _fleet(screen, found) if found else screen.line("No instance is in that state.")


def _gone(screen: Screen, found: list[Instance]) -> None:
    if not found:
        return screen.line("No instance has gone within a day.")
    latest_first = sorted(found, key=lambda each: each["gone"]["at"], reverse=True)
    rows = ((it["agent_id"], it["instance_id"], _ailment(it), _address(it)) for it in latest_first)
    return screen.table(["agent", "instance", "gone", "endpoint"], rows)


def _ailment(each: Instance) -> str:
    match each:
        case {"gone": {"reason": reason, "at": at}}:
            return f"{reason} {render.age(datetime.fromisoformat(at))} ago"
        case {"state": "not_connected"}:
            return "not connected: it sends heartbeats, but has no link to any router"
        case {"state": "unreachable", "unreachable": {"routers": some, "of_routers": every} as why}:
            who = "routers" if some == every else f"{some} of {every} routers"
            return f"{who} cannot dial {_address(each)}: {why['detail']}"
        case {"state": "failing", "last_error": error}:
            return _last_error(error)
    return ""


def _last_error(error: dict[str, Any]) -> str:
    where = f", in the task {error['task_id']}" if error["task_id"] else ""
    return f"{error['code']} {render.age(datetime.fromisoformat(error['at']))} ago{where}"


def _address(each: Instance) -> str:
    return str(each["runtime"]["endpoint"]).partition("?")[0]


def _rank(each: Instance) -> int:
    state = "alive" if each["state"] == "drained" else each["state"]
    return _STATES.index(state) if state in _STATES else 0


def _fleet(screen: Screen, found: list[Instance]) -> None:
    if not found:
        return screen.line("No agents found. `agent-reach demo` starts three.")
    replicas = [list(group) for _, group in groupby(found, lambda each: each["agent_id"])]
    replicas.sort(key=lambda group: min(map(_rank, group)))
    has_versions = any("version" in each for each in found)
    screen.table(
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
    worst = (min(group, key=_rank) for group in replicas)
    if ailing := [(each["agent_id"], _ailment(each)) for each in worst if _ailment(each)]:
        screen.gap()
        screen.fields(ailing)
    return None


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
    worst, errors = min(group, key=_rank), [it["last_error"] for it in group if "last_error" in it]
    screen.fields([("fault", _ailment(worst) if "unreachable" in worst else None)])
    screen.fields([("advice", _ADVICE if worst["state"] == "unreachable" else None)])
    if errors:
        screen.fields([("last error", _last_error(max(errors, key=lambda each: each["at"])))])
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
