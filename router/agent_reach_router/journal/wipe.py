"""Overwrites what deleted rows have left in an SQLite journal's files, while routers use it.

`secure_delete` zeroes a row where it lies as it is deleted. But a page that is split or merged has
old copies of rows in its gap, the unused space before its cells (sqlite.org/fileformat.html, 1.6).
That leaves a part of several records in a hundred. VACUUM would remove them, and stop all work for
as long as it takes to copy the journal. So the gaps are zeroed in place, a stretch at a time. No
byte that SQLite reads is changed, so it does not matter where this is cut off.

What keeps that safe:

- Closing any descriptor of a file drops all of a process's locks on it, and SQLite then takes the
  WAL for unused. So this is a process of its own, whose one descriptor outlives its connections.
- It reads and writes only while it has the write lock and the WAL is wholly copied and synced, so
  the file is the database, and no checkpoint has anything to write to it.
- It writes nothing but gaps. That a power cut spares the bytes beside a write is what SQLite itself
  assumes (sqlite.org/psow.html).
"""

import contextlib
import os
import sqlite3
import struct
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_STRETCH_BYTES = 32 * 2**20  # for which writers wait
_READERS_SEC = 0.05  # and for as long again, if readers hold up the checkpoint
_PATIENCE_SEC = 60
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # by the first byte of a b-tree's page
_FILE_HEADER_BYTES = 100
# Overflow pages and the freelist's trunks start with a page's number, whose first byte is below 2
# up to here. The freelist's leaves are never read.
_MAX_PAGES = 2**25


def wipe(path: Path) -> None:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("r+b", buffering=0)).fileno()
        writer, checker = (stack.enter_context(contextlib.closing(_connect(path))) for _ in "wc")
        [(page_size, has_maps)] = writer.execute(
            "SELECT * FROM pragma_page_size, pragma_auto_vacuum"
        )
        # Two neighbours in a b-tree may swap places between stretches, so those go round twice.
        for _ in range(1 if path.stat().st_size < _STRETCH_BYTES else 2):
            start, size = 0, 1
            while start < size:
                os.pread(file, _STRETCH_BYTES, start)  # so that no writer waits for the disk
                _lock(writer, checker)
                began, size = time.monotonic(), os.fstat(file).st_size
                if has_maps or size >= _MAX_PAGES * page_size:
                    raise sqlite3.NotSupportedError("it has auto_vacuum, or 2^25 pages")
                end = min(start + _STRETCH_BYTES, size)
                for offset in range(start, end, page_size):
                    _zero_gap(file, offset, page_size)
                # A commit makes every connection forget the pages that it has cached.
                writer.execute("PRAGMA user_version = 0")
                writer.execute("COMMIT")
                os.fsync(file)
                start = end
                time.sleep(time.monotonic() - began)
        _empty_wal(checker)


def _connect(path: Path) -> sqlite3.Connection:
    """Its checkpoints let the WAL be overwritten, so they are as durable as a router's."""
    connection = sqlite3.connect(path, timeout=_PATIENCE_SEC, isolation_level=None)
    for pragma in ("synchronous = FULL", "fullfsync = ON", "wal_autocheckpoint = 0"):
        connection.execute(f"PRAGMA {pragma}")
    return connection


def _lock(writer: sqlite3.Connection, checker: sqlite3.Connection) -> None:
    """Returns once the file has every commit, and nothing else can write to it.

    The lock comes first, so that no commit starts the WAL anew as the checkpoint begins. Before
    3.51.3, SQLite can lose commits in that race (sqlite.org/wal.html, the WAL-reset bug).
    """
    for _ in _tries():
        writer.execute("BEGIN IMMEDIATE")
        deadline = time.monotonic() + _READERS_SEC
        while time.monotonic() < deadline:
            [(is_busy, frames, copied)] = checker.execute("PRAGMA wal_checkpoint(PASSIVE)")
            if not is_busy and frames == copied:
                return
            time.sleep(0.002)
        writer.execute("ROLLBACK")


def _zero_gap(file: int, offset: int, page_size: int) -> None:
    page, at = os.pread(file, page_size, offset), 0 if offset else _FILE_HEADER_BYTES
    if not (header_bytes := _HEADER_BYTES.get(page[at])):
        return
    cells, content = struct.unpack_from(">HH", page, at + 3)
    start, end = at + header_bytes + 2 * cells, content or 2**16
    is_sound = start <= end <= len(page) == page_size
    if is_sound and page.count(0, start, end) == end - start:
        return
    if (
        not is_sound
        or min(struct.unpack_from(f">{cells}H", page, at + header_bytes) or [end]) < end
    ):
        raise sqlite3.DatabaseError(f"its page {offset // page_size + 1} is damaged")
    if os.pwrite(file, bytes(end - start), offset + start) != end - start:
        raise OSError("a write was cut short")


def _empty_wal(checker: sqlite3.Connection) -> None:
    checker.execute(f"PRAGMA busy_timeout = {_READERS_SEC * 1000:.0f}")
    for _ in _tries():
        if not checker.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            return


def _tries() -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE_SEC
    while time.monotonic() < deadline:
        yield
        time.sleep(4 * _READERS_SEC)
    raise TimeoutError("a long read keeps the WAL in use")


def _exit_with_parent() -> None:
    """Only the parent has the other end of the standard input."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        wipe(Path(sys.argv[1]))
    except (sqlite3.Error, OSError) as error:
        sys.exit(f"the journal cannot be wiped: {error}")
