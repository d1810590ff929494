"""What each witness saw, written before it acts on it, so that kill -9 hides nothing.

A line is a story's number, padded so that it sorts, and a fact in JSON. Times are those of the
machine's monotonic clock, which all its processes share.
"""

import os
import time
from pathlib import Path

import msgspec

THE_RUN = 0  # in place of a story's number, for the faults and the services' logs


class Ledger:
    def __init__(self, folder):
        self._path = Path(folder) / f"{os.getpid()}-{time.monotonic_ns()}.facts"
        self._file = self._path.open("ab", buffering=0)

    def add(self, story, fact, **details):
        line = msgspec.json.encode({"fact": fact, "at": time.monotonic(), **details})
        self._file.write(b"%012d %b\n" % (story, line))

    def close(self):
        self._file.close()
