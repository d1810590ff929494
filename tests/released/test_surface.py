"""What the user docs show, and programs may therefore depend on.

A line of surface.txt may be added, and never taken away. What the docs do not show is left out, and
may change. After documenting something new: `python -m tests.released.test_surface`.
"""

import inspect
import json
import re
import urllib.request
from pathlib import Path

import click
import msgspec

import agent_reach
from agent_reach import testing
from agent_reach_cli import main
from agent_reach_hosting.settings import Settings
from tests.docs.test_pages import PAGES, keys_and_defaults

RECORDED = Path(__file__).with_name("surface.txt")
NOT_USER_DOCS = "CHANGELOG.md", "docs/design.md", "benchmarks/"
MADE_BY_USERS = (
    *("AgentRuntime", "AsyncClient", "Client", "Cluster", "FakeHop", "Reply", "Router"),
    *("Fail", "Handoff", "Reject", "RetryLater"),
)
BETWEEN_SERVICES = "/v1/snapshot", "/v1/outcomes", "/v1/probes"  # their bodies are not documented


def names_in(*pages):
    """The identifiers and flags in their code, inline or in a block."""
    code = " ".join(re.findall(r"^```.*?^```$|`[^`\n]+`", "\n".join(pages), re.M | re.S))
    return {*re.findall(r"\w+", code), *re.findall(r"(?<![\w-])--?\w[\w-]*", code)}


SHOWN = names_in(*(text for page, text in PAGES.items() if not page.startswith(NOT_USER_DOCS)))


def parameters(name, function):
    yield f"{name}()"
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {position}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
        if each.name != "self" and each.kind != each.VAR_KEYWORD and (place or each.name in SHOWN):
            yield f"{name}({each.name}{place}{'' if each.default is each.empty else ', optional'})"


def is_exported(kind):
    return getattr(agent_reach, kind.__name__, None) is kind


def python_names():
    for module in agent_reach, testing:
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                yield from parameters(full, value)
                continue
            bases = [each.__name__ for each in value.__mro__[1:] if is_exported(each)]
            yield from (full, *(f"{full} is a {base}" for base in bases))
            if name in MADE_BY_USERS:
                yield from parameters(f"{full}.__init__", value.__init__)
            if issubclass(value, msgspec.Struct):
                yield from (f"{full}.{field}" for field in SHOWN & {*value.__struct_fields__})
            for member, held in inspect.getmembers(value):
                if member in SHOWN and not member.startswith("_"):
                    if is_ours(held):
                        yield from parameters(f"{full}.{member}", held)
                    elif isinstance(held, property):
                        yield f"{full}.{member}"


def is_ours(value):
    return callable(value) and str(getattr(value, "__module__", "")).startswith("agent_reach")


def commands(name, command):
    yield name
    for each in command.params:
        yield from (f"{name} {flag}" for flag in each.opts if flag[0] == "-" and flag in SHOWN)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for below in command.list_commands(context):
            yield from commands(f"{name} {below}", command.get_command(context, below))


def fields(at, schema, components):
    """By their paths, because only the names of the exported types are public."""
    if name := schema.get("$ref", "").rpartition("/")[2]:
        if name in agent_reach.__all__:
            yield f"{at} is a {name}"
        else:
            yield from fields(at, components[name], components)
    for part in *schema.get("anyOf", ()), schema.get("items"):
        if part:
            yield from fields(at, part, components)
    for field, part in schema.get("properties", {}).items():
        if field in SHOWN:
            yield f"{at}.{field}"
            yield from fields(f"{at}.{field}", part, components)


def bodies(operation):
    replies = [each for status, each in operation["responses"].items() if status.startswith("2")]
    for side, messages in ("request", [operation.get("requestBody", {})]), ("reply", replies):
        for message in messages:
            if body := message.get("content", {}).get("application/json"):
                yield side, body.get("schema", {})


def api(service, url):
    with urllib.request.urlopen(f"{url}/openapi.json") as reply:
        description = json.load(reply)
    components = description["components"]["schemas"]
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{service} {method.upper()} {path}")
            shown = SHOWN
            if path in BETWEEN_SERVICES:
                shown = names_in(*re.findall(rf".* {path}`.*", PAGES["docs/reference/http-api.md"]))
            else:
                for side, schema in bodies(operation):
                    yield from fields(f"{route} {side}", schema, components)
            queries = (each for each in operation.get("parameters", ()) if each["in"] == "query")
            yield from (f"{route}?{each['name']}" for each in queries if each["name"] in shown)
    for name in components.keys() & {*agent_reach.__all__, "Problem"}:
        yield from fields(f"json {name}", components[name], components)


def surface(cluster):
    return {
        *python_names(),
        *commands("agent-reach", main),
        *api("registry", cluster.registry_url),
        *api("router", cluster.router_url),
        *(f"setting {key}: {default}" for key, default in keys_and_defaults(Settings)),
    }


def test_the_documented_surface_is_the_recorded_one(cluster):
    recorded, present = set(RECORDED.read_text().splitlines()), surface(cluster)

    assert recorded - present == set(), "programs may depend on these: keep them, and their docs"
    assert present - recorded == set(), "these are new; record them if they are meant to last"


if __name__ == "__main__":
    with testing.Cluster() as running:
        lines = surface(running) | set(RECORDED.read_text().splitlines())
    RECORDED.write_text("".join(f"{line}\n" for line in sorted(lines)))
