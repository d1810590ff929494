"""A transaction is a generator that yields statements and is sent their rows.

It does no I/O itself, so a blocking driver can run it on a thread, start to finish, without a trip
to the event loop for each statement, and an asynchronous driver can run the same code.
"""

from collections.abc import Generator, Sequence, Sized
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Row = Sequence[Any]


class Sql(NamedTuple):
    text: str
    params: Row = ()


class SqlValues(NamedTuple):
    """A statement over many rows. `{values}` in its text stands for `VALUES (?, …), …`."""

    text: str
    rows: Sequence[Row]


Script = Generator[Sql | SqlValues, list[Row], T]

# The most values in one `IN (…)`, and so the most writes in one commit.
MAX_BATCH = 500


def marks(values: Sized) -> str:
    return ",".join("?" * len(values))
