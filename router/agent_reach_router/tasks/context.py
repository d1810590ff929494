"""The context of a task. A handoff sends only changes, so it loses nothing by omission."""

from typing import Any

import msgspec

from agent_reach.protocol import codec
from agent_reach.protocol.context import Context, ContextShape

# Contexts share its lists, which is safe because no context is ever changed in place.
_BLANK: Context = msgspec.to_builtins(ContextShape())


def start(task_id: str, given: Context) -> Context:
    """The caller's context with every known field present, so agents need not test for them."""
    collected = _BLANK["collected"] | given.get("collected", {})
    return {"task_id": task_id, **_BLANK, **given} | {"task_id": task_id, "collected": collected}


def merge(context: Context, update: Context, callers: Context) -> tuple[Context, Context]:
    """Returns the new context, and what happened to each field that the update named.

    That is `added` (items or keys), `replaced` (old and new) or `refused`, each by JSON pointer.
    """
    merged = context | {key: dict(context[key]) for key in ("constraints", "collected")}
    change: Context = {"added": {}, "replaced": {}, "refused": {}}

    def put(within: Context, path: tuple[str, ...], value: Any, protected: bool = False) -> None:
        key, pointer = path[-1], codec.pointer(path)
        if key in within and codec.digest(within[key]) == codec.digest(value):
            return
        if protected:
            change["refused"][pointer] = value
            return
        if within.get(key) in (None, []):
            change["added"][pointer] = value
        else:
            change["replaced"][pointer] = {"old": within[key], "new": value}
        within[key] = value

    for key, value in update.get("constraints", {}).items():
        put(
            merged["constraints"],
            ("constraints", key),
            value,
            key in callers.get("constraints", {}),
        )
    for key, value in update.get("collected", {}).items():
        held = merged["collected"].get(key, [])
        if key == "blockers" or not isinstance(value, list) or not isinstance(held, list):
            put(merged["collected"], ("collected", key), value)
        elif new := _not_yet_in(held, value):
            merged["collected"][key] = held + new
            change["added"][codec.pointer(("collected", key))] = new
    protected = {
        "task_id": True,
        "goal": callers.get("goal") is not None,
        "approval_required": context["approval_required"],
    }
    for key, value in update.items():
        if key not in ("constraints", "collected"):
            put(merged, (key,), value, protected.get(key, False))
    return merged, change


def _not_yet_in(held: list[Any], given: list[Any]) -> list[Any]:
    known = set(map(codec.to_sorted_json, held))
    fresh = {codec.to_sorted_json(item): item for item in given}
    return [item for key, item in fresh.items() if key not in known]
