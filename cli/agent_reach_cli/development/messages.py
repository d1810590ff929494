"""What a child and its supervisor tell each other, over a socket pair."""

import pickle
from typing import Literal

from msgspec import Struct

# From the supervisor. At the end of the stream, the child hands its hops back and exits.
RETIRE = b"r"  # leave the registry, and finish the running hops
MAKE_WAY = b"w"  # likewise, but leave last, since no successor can start before that

LENGTH_BYTES = 4

Stamp = tuple[int, ...] | None  # of a file; None if it is missing


class Read(Struct):
    path: str
    stamp: Stamp


class Wrote(Struct):
    path: str


class Outdated(Struct):
    """It has seen a change itself, and takes no more hops."""

    paths: list[str]


class Serving(Struct):
    skills: dict[str, list[str]]  # by agent


class StartFailed(Struct):
    # `in_use`: a port or a lock, which its predecessor may hold.
    cause: Literal["wrong_target", "in_use", "error"]
    detail: str


class HopEvent(Struct):
    task_id: str
    skill_id: str
    word: str
    detail: str = ""
    took_ms: float | None = None
    traceback: str | None = None


Message = Read | Wrote | Outdated | Serving | StartFailed | HopEvent


def framed(message: Message) -> bytes:
    """Pickled, since a path or a traceback need not be valid Unicode."""
    body = pickle.dumps(message)
    return len(body).to_bytes(LENGTH_BYTES) + body
