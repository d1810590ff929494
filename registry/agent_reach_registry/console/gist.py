"""A few values of a payload, by which a row can be told from its neighbours. No I/O."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from agent_reach_hosting.invisible import escape_invisible

_MAX_VALUES_SEEN = 200
_MAX_VALUES = 4
_MAX_CHARS = 48  # of one value among several
_LEAD_CHARS = 12  # before a word that was searched for


def gist(payload: Any, q: str | None = None) -> list[tuple[str, str]]:
    """Keys with their values. Those that hold a word of the search `q` come first."""
    words = (q or "").lower().split()
    values = list(islice(_values("", payload), _MAX_VALUES_SEEN))
    room = _MAX_CHARS * (3 if len(values) == 1 else 1)
    placed = [(_place(words, text), key, text) for key, text in values]
    placed.sort(key=lambda each: each[0] is None)
    return [
        (_cut(key, 0, _MAX_CHARS), _cut(text, at or 0, room))
        for at, key, text in placed[:_MAX_VALUES]
    ]


def _values(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _values(name, each)
    elif isinstance(value, list):
        for each in value:
            yield from _values(key, each)
    elif value not in (None, ""):
        yield key, str(value).lower() if isinstance(value, bool) else str(value)


def _place(words: list[str], text: str) -> int | None:
    lowered = text.lower() if words else ""
    return min((at for word in words if (at := lowered.find(word)) >= 0), default=None)


def _cut(text: str, around: int, room: int) -> str:
    start = 0 if len(text) <= room or around < room // 2 else around - _LEAD_CHARS
    piece = escape_invisible(" ".join(text[start : start + room].split()))
    return f"{'…' if start else ''}{piece}{'…' if start + room < len(text) else ''}"
