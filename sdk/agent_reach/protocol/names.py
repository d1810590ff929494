"""Ids, tags and the other small values that every message shares."""

import os
import random
import time
import unicodedata
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

T = TypeVar("T")

YEAR_SEC = 365 * 86400

# `$` alone would let a closing newline through.
Id = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._:-]+$(?!\n)", max_length=128)]
Name = Annotated[
    str, Meta(pattern=r"^(?![\s.])[^/\x00-\x1f\x7f]*[^/\x00-\x20\x7f]$(?!\n)", max_length=128)
]
# It may hold a slash, as many an operationId does.
ActionName = Annotated[
    str, Meta(pattern=r"^(?![\s.])[^\x00-\x1f\x7f]*[^\x00-\x20\x7f]$(?!\n)", max_length=128)
]
Tag = Annotated[str, Meta(pattern=r"^\s*[^\s\x00][^\x00]*$", max_length=128)]
Tags = Annotated[list[Tag], Meta(max_length=64)]
Seconds = Annotated[float, Meta(gt=0, le=YEAR_SEC)]

# Ids are no secret, so they need no system call; but a program's `random.seed` must not reach them.
_random = random.Random()
if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_random.seed)


class Page(Struct, Generic[T]):
    items: list[T]
    next: str | None = None


def new_id() -> str:
    """An id that sorts by time, so the journal's indexes grow at one end and stay cheap."""
    return f"{time.time_ns() // 1000:014x}{_random.getrandbits(56):014x}"


@lru_cache(maxsize=4096)
def fold_tag(tag: str) -> str:
    """The form in which tags are compared: no case, no outer spaces, one spelling per letter."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", tag).casefold()).strip()


def moment(unix_sec: float) -> datetime:
    return datetime.fromtimestamp(unix_sec, UTC)
