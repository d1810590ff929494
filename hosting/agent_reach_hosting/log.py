"""The services' log: one JSON object a line.

A line per task through `logging` would cost a tenth of the task, so lines are encoded straight into
a buffer that is written a few times a second. Inside someone else's program (a test, the demo),
nothing is written, and warnings go to `logging`.
"""

import asyncio
import contextlib
import logging
import sys
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from aiohttp.http import HttpProcessingError

from agent_reach.protocol.codec import to_json

_FLUSH_SEC = 0.05

_logger = logging.getLogger("agent_reach")


class _JsonLinesHandler(logging.Handler):
    """The buffer. It takes libraries' warnings too, so that every line is JSON."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._loop = asyncio.get_running_loop()
        self._lines: list[bytes] = []

    def add(self, level: str, event: str, fields: dict[str, Any]) -> None:
        self._lines.append(
            to_json({"at": datetime.now(UTC), "level": level, "event": event, **fields})
        )
        if len(self._lines) == 1:
            self._loop.call_later(_FLUSH_SEC, self.flush)

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and isinstance(cause := record.exc_info[1], HttpProcessingError):
            # Its message quotes the request's own lines, and one of them may hold a token.
            fields = {"detail": type(cause).__name__}
            self._loop.call_soon_threadsafe(self.add, "warning", "malformed_request", fields)
            return
        fields = {"detail": self.format(record).encode(errors="replace").decode()}
        event = getattr(record, "event", record.name)
        self._loop.call_soon_threadsafe(self.add, record.levelname.lower(), event, fields)

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        with contextlib.suppress(OSError):  # a full disk or a closed pipe must not stop the work
            sys.stderr.buffer.write(b"\n".join([*lines, b""]))
            sys.stderr.buffer.flush()


_lines: _JsonLinesHandler | None = None


@contextlib.contextmanager
def to_stderr() -> Iterator[None]:
    global _lines
    _lines = lines = _JsonLinesHandler()
    logging.root.addHandler(lines)
    try:
        yield
    finally:
        logging.root.removeHandler(lines)
        lines.flush()
        _lines = None


def info(event: str, **fields: Any) -> None:
    if _lines is not None:
        _lines.add("info", event, fields)


def warning(event: str, **fields: Any) -> None:
    if _lines is not None:
        _lines.add("warning", event, fields)
    else:
        _logger.warning("%s: %s", event, _in_words(fields), extra={"event": event})


def error(event: str, cause: BaseException, **fields: Any) -> None:
    if _lines is not None:
        _lines.add(
            "error", event, fields | {"traceback": "".join(traceback.format_exception(cause))}
        )
    else:
        _logger.error("%s: %s", event, _in_words(fields), exc_info=cause)


def _in_words(fields: dict[str, Any]) -> str:
    return " ".join(f"{name}={value!r}" for name, value in fields.items())
