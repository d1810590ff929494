"""From `module:name` or `file.py:name` to the agent."""

import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from agent_reach import AgentRuntime

_OWN_MODULES = "agent_reach_cli.", "importlib", "_frozen_importlib"


class WrongTarget(Exception):
    pass


def load(target: str) -> AgentRuntime:
    where, _, name = target.partition(":")
    sys.path.insert(0, os.getcwd())
    module = _from_file(Path(where)) if where.endswith(".py") or "/" in where else _imported(where)
    agents = {key: each for key, each in vars(module).items() if isinstance(each, AgentRuntime)}
    if not name and len(set(agents.values())) == 1:
        return next(iter(agents.values()))
    if isinstance(found := getattr(module, name, None), AgentRuntime):
        return found
    place = getattr(module, "__file__", None) or where
    if found is not None:
        fault = f"{name} in {place} is a {type(found).__name__}, not an AgentRuntime"
    elif name:
        fault = f"{place} has no {name!r}"
    else:
        fault = f"{place} has {'several agents' if agents else 'no agent'}"
    choices = " or ".join(f"{where}:{key}" for key in agents)
    advice = f"try {choices}" if agents else "make an AgentRuntime at the top level of the module"
    raise WrongTarget(f"{fault}; {advice}")


def own_traceback(error: BaseException) -> str:
    """Without the frames that only led to the user's code."""
    frame = error.__traceback__
    while frame and frame.tb_frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame))


def _imported(name: str) -> ModuleType:
    if not all(name.split(".")):
        raise WrongTarget(f"{name!r} is not the name of a module; give MODULE:NAME or FILE.py:NAME")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # but one that it imports
            raise
        raise WrongTarget(f"there is no module {name!r} in {os.getcwd()}, or installed") from None


def _from_file(path: Path) -> ModuleType:
    """As `python FILE` would see its neighbours; or, in a package, as `python -m` would."""
    root = (whole := Path(os.path.abspath(path))).parent
    while (root / "__init__.py").exists():
        root = root.parent
    name = ".".join(whole.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    spec = importlib.util.spec_from_file_location(name, whole)
    if not (whole.is_file() and spec and spec.loader):
        raise WrongTarget(f"there is no Python file {path}")
    sys.path.insert(0, str(root))
    if root != whole.parent:
        return importlib.import_module(name)
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    spec.loader.exec_module(module)
    return module
