"""`agent-reach-sdk`: the SDK with none of the services, and none of what only they need."""

import ast
import subprocess
import sys
import tomllib

import pytest

from benchmarks.processes import ROOT

FULL, SDK = (tomllib.loads((at / "pyproject.toml").read_text()) for at in (ROOT, ROOT / "sdk"))
PACKAGE = ROOT / "sdk" / "agent_reach"
NEEDS = {"agent_reach", "aiohttp", "msgpack", "msgspec", "yarl"}  # aiohttp's URLs are yarl's
# Each is imported only for those who have it.
OPTIONAL = {
    "agent/function.py": {"annotationlib"},  # in the standard library from Python 3.14
    "agent/hop.py": {"typing_extensions"},  # for type checkers, which bring their own
    "agent/step_methods.py": {"typing_extensions"},
    "protocol/tasks.py": {"typing_extensions"},
    "protocol/hints/pydantic_schema.py": {"pydantic", "pydantic_core"},
    "protocol/hints/pydantic_shape.py": {"pydantic", "pydantic_core"},
    "net/spans.py": {"opentelemetry"},
    "protocol/files.py": {"pydantic_core"},
    "server.py": {"agent_reach_cli"},
    "testing/cluster.py": {"agent_reach_cli"},
}
WITHOUT_SERVICES = """
import runpy, sys
for name in "cli", "hosting", "registry", "router":
    sys.modules[f"agent_reach_{name}"] = None
import agent_reach.testing
print("imported")
"""


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_it_imports_nothing_beyond_its_declared_needs():
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        packages = {module.partition(".")[0] for module in imported_by(path)}

        assert packages - sys.stdlib_module_names - NEEDS <= OPTIONAL.get(name, set()), name


def test_the_two_distributions_agree():
    full, sdk = FULL["project"], SDK["project"]

    assert (sdk["version"], sdk["requires-python"]) == (full["version"], full["requires-python"])
    assert sdk["dependencies"] == [
        each for each in full["dependencies"] if each.partition(">")[0] in NEEDS
    ]
    assert sdk["optional-dependencies"].items() <= full["optional-dependencies"].items()


def test_every_package_is_marked_as_typed():
    for package in FULL["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        assert (ROOT / package / "py.typed").exists(), package


@pytest.mark.parametrize(
    "use", ["agent_reach.testing.Cluster()", "runpy.run_module('agent_reach.server')"]
)
def test_what_runs_the_services_says_how_to_install_them(use):
    command = [sys.executable, "-c", WITHOUT_SERVICES + use]
    done = subprocess.run(command, capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (1, "imported\n")
    assert done.stderr.endswith("pip uninstall agent-reach-sdk && pip install .\n")
