"""Proof of one attempt. A token names its task, so any router can check it against the journal."""

import os
import re
from collections.abc import Iterator


def _secrets() -> Iterator[str]:
    """In bulk, because a system call for each would be a twentieth of a task's cost."""
    while True:
        yield from os.urandom(4096).hex(" ", 16).split()


_next_secret = _secrets().__next__


def new_hop_token(task_id: str) -> str:
    return f"{_next_secret()}.{task_id}"


def is_one(token: str) -> bool:
    return re.match(r"[0-9a-f]{32}\.", token) is not None


def task_id_of(hop_token: str) -> str:
    return hop_token.partition(".")[2]
