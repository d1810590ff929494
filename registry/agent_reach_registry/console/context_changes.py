"""What a handoff did to the context, and which of that is a loss. No I/O."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from agent_reach_registry.console.formats import json_text

_BLOCKERS = "/collected/blockers"
_EMPTY: tuple[Any, ...] = None, "", [], {}
_MAX_CHARS = 1000
_AROUND_CHARS = 60


class ContextChange(NamedTuple):
    kind: Literal["added", "replaced", "cleared", "dropped", "refused"]
    pointer: str
    old: str = ""
    new: str = ""

    @property
    def is_loss(self) -> bool:
        """A new plan is routine, and a cleared blocker is progress."""
        return self.kind in ("dropped", "refused")


def changes_in(change: dict[str, Any]) -> Iterator[ContextChange]:
    for pointer, value in change.get("added", {}).items():
        yield ContextChange("added", pointer, new=_ends(_text(value)))
    for pointer, both in change.get("replaced", {}).items():
        yield from _replacement(pointer, both["old"], both["new"])
    for pointer, value in change.get("refused", {}).items():
        yield ContextChange("refused", pointer, old=_ends(_text(value)))


def _replacement(pointer: str, old: Any, new: Any) -> Iterator[ContextChange]:
    if pointer == _BLOCKERS and isinstance(old, list) and isinstance(new, list):
        cleared, added = _not_in(new, old), _not_in(old, new)
        if cleared:
            yield ContextChange("cleared", pointer, old=_ends(_text(cleared)))
        if added:
            yield ContextChange("added", pointer, new=_ends(_text(added)))
    elif new in _EMPTY and old not in _EMPTY:
        yield ContextChange("dropped", pointer, old=_ends(_text(old)))
    else:
        kind: Any = "dropped" if pointer.startswith("/collected/") else "replaced"
        yield ContextChange(kind, pointer, *_differences(_text(old), _text(new)))


def _differences(old: str, new: str) -> tuple[str, str]:
    """Of long texts, the part from their first difference to their last."""
    if max(len(old), len(new)) <= _MAX_CHARS:
        return old, new
    same = _alike_for(old, new)
    start = max(same - _AROUND_CHARS, 0)
    spare = max(_alike_for(old[same:][::-1], new[same:][::-1]) - _AROUND_CHARS, 0)

    def part(text: str) -> str:
        return "…" * bool(start) + _ends(text[start : len(text) - spare]) + "…" * bool(spare)

    return part(old), part(new)


def _alike_for(one: str, other: str) -> int:
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _ends(text: str) -> str:
    half = _MAX_CHARS // 2
    return text if len(text) <= _MAX_CHARS else f"{text[:half]} … {text[-half:]}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) and value else json_text(value, indent=0)


def _not_in(others: list[Any], items: list[Any]) -> list[Any]:
    known = set(map(repr, others))
    return [each for each in items if repr(each) not in known]
