"""What users' programs depend on. A line of surface.txt may be added, and never taken away.

After adding to the surface: `python -m tests.released.test_surface`.
"""

import inspect
import json
import urllib.request
from pathlib import Path

import click
import msgspec

import agent_reach
from agent_reach import testing
from agent_reach_cli import main
from agent_reach_hosting.settings import Settings
from tests.docs.test_pages import keys_and_defaults

RECORDED = Path(__file__).with_name("surface.txt")


def parameters(name, function):
    yield f"{name}()"
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {position}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
        if each.name != "self":
            yield f"{name}({each.name}{place}{'' if each.default is each.empty else ', optional'})"


def python_names():
    for module in agent_reach, testing:
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            bases = [each.__name__ for each in inspect.getmro(value)[1:] if is_ours(each)]
            yield from (full, *(f"{full} is a {base}" for base in bases))
            if issubclass(value, msgspec.Struct):
                yield from (f"{full}.{field}" for field in value.__struct_fields__)
            for member, held in inspect.getmembers(value):
                is_made_by_users = member == "__init__" and name != "Hop"
                if is_ours(held) and (is_made_by_users or not member.startswith("_")):
                    yield from parameters(f"{full}.{member}", held)
                elif isinstance(held, property) and not member.startswith("_"):
                    yield f"{full}.{member}"


def is_ours(value):
    return callable(value) and str(getattr(value, "__module__", "")).startswith("agent_reach")


def commands(name, command):
    yield name
    for each in command.params:
        yield from (f"{name} {flag}" for flag in each.opts)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for below in command.list_commands(context):
            yield from commands(f"{name} {below}", command.get_command(context, below))


def api(service, url):
    with urllib.request.urlopen(f"{url}/openapi.json") as reply:
        description = json.load(reply)
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{service} {method.upper()} {path}")
            queries = (each for each in operation.get("parameters", ()) if each["in"] == "query")
            yield from (f"{route}?{each['name']}" for each in queries)
    for name, schema in description["components"]["schemas"].items():
        yield from (f"json {name}.{field}" for field in schema.get("properties", ()))


def surface(cluster):
    return {
        *python_names(),
        *commands("agent-reach", main),
        *api("registry", cluster.registry_url),
        *api("router", cluster.router_url),
        *(f"setting {key}: {default}" for key, default in keys_and_defaults(Settings)),
    }


def test_the_public_surface_is_the_recorded_one(cluster):
    recorded, present = set(RECORDED.read_text().splitlines()), surface(cluster)

    assert recorded - present == set(), "these were released, and programs may depend on them"
    assert present - recorded == set(), "these are new; record them if they are meant to last"


if __name__ == "__main__":
    with testing.Cluster() as running:
        lines = surface(running) | set(RECORDED.read_text().splitlines())
    RECORDED.write_text("".join(f"{line}\n" for line in sorted(lines)))
