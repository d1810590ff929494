"""Overwrites what deleted rows have left in an SQLite journal's files, while routers use it.

`secure_delete` zeroes a row where it lies as it is deleted. But a page that is split or merged has
old copies of rows in its gap, the unused space before its cells (sqlite.org/fileformat.html, 1.6).
That leaves a part of several records in a hundred. VACUUM would remove them, and stop all work for
as long as it takes to copy the journal. So the gaps are zeroed in place, a stretch at a time. No
byte that SQLite reads is changed, so it does not matter where this is cut off.

It runs as a process of its own, since closing a file drops all of a process's locks on it.
"""

import contextlib
import mmap
import sqlite3
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_STRETCH_BYTES = 32 * 2**20  # for which writers wait
_READERS_SEC = 0.05  # and for as long again, if readers hold up the checkpoint
_PATIENCE_SEC = 60
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # by the first byte of a b-tree's page
_FILE_HEADER_BYTES = 100
# Other pages start with a page's number, whose first byte is below 2 up to here.
_MAX_PAGES = 2**25


def wipe(path: Path) -> None:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("r+b"))
        writer, checker = (stack.enter_context(contextlib.closing(_connect(path))) for _ in "wc")
        [(page_size, has_maps)] = writer.execute(
            "SELECT * FROM pragma_page_size, pragma_auto_vacuum"
        )
        # Two neighbours in a b-tree may swap places between stretches, so those go round twice.
        for _ in range(1 if path.stat().st_size < _STRETCH_BYTES else 2):
            start, size = 0, 1
            while start < size:
                file.seek(start)
                file.read(_STRETCH_BYTES)  # so that no writer waits for the disk
                _lock(writer, checker)
                began, size = time.monotonic(), path.stat().st_size
                if has_maps or size >= _MAX_PAGES * page_size:
                    raise sqlite3.NotSupportedError("it has auto_vacuum, or 2^25 pages")
                with mmap.mmap(file.fileno(), size) as pages:
                    end = min(start + _STRETCH_BYTES, size)
                    for offset in range(start, end, page_size):
                        _zero_gap(pages, offset)
                    # A commit makes every connection forget the pages that it has cached.
                    writer.execute("PRAGMA user_version = 0")
                    writer.execute("COMMIT")
                    pages.flush()
                start = end
                time.sleep(time.monotonic() - began)
        _empty_wal(checker)


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=_PATIENCE_SEC, isolation_level=None)


def _lock(writer: sqlite3.Connection, checker: sqlite3.Connection) -> None:
    """Returns once the file has every commit, and nothing else can write to it."""
    for _ in _tries():
        checker.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        writer.execute("BEGIN IMMEDIATE")
        deadline = time.monotonic() + _READERS_SEC
        while time.monotonic() < deadline:
            [(is_busy, frames, copied)] = checker.execute("PRAGMA wal_checkpoint(PASSIVE)")
            if not is_busy and frames == copied:
                return
            time.sleep(0.002)
        writer.execute("ROLLBACK")


def _zero_gap(pages: mmap.mmap, page: int) -> None:
    at = page or _FILE_HEADER_BYTES
    if header_bytes := _HEADER_BYTES.get(pages[at]):
        start = at + header_bytes + 2 * int.from_bytes(pages[at + 3 : at + 5])
        end = page + (int.from_bytes(pages[at + 5 : at + 7]) or 2**16)
        if pages[start:end] != (zeros := bytes(end - start)):
            pages[start:end] = zeros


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


if __name__ == "__main__":
    try:
        wipe(Path(sys.argv[1]))
    except (sqlite3.Error, OSError) as error:
        sys.exit(f"the journal cannot be wiped: {error}")
