"""What a task or a call is found by: its texts, and the cause of its failure.

The same functions feed the index when a record is written, and check each hit against the record as
its reader is shown it. So a hit never rests on what is hidden, whatever the index once took in.
"""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.tasks import Error, TaskRecord
from agent_reach_router.journal import words
from agent_reach_router.redaction import Mask

MAX_BYTES = 16_384  # of one field, such as the payload
_SHARED_LEVELS = 4
_LEAST_ROOM = 32
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ESCAPE = re.compile(rb"\\(?:u....|.)")
_MAX_PATTERN_CHARS = 200
_KIND_CHARS = 8
# A larger input may be stored apart, and a cause must not depend on whether that part was read.
_MAX_INPUT_BYTES = 1000
_LAST_ERROR = "; the last error was "
_PARTICULAR = re.compile(
    r"""(?<!\w) (['"]) (?![a-z_]+\1) .*? \1 (?!\w)  # quoted, unless it is a field's name
      | (?<![\w@.+-]) (?!(?<=HTTP\ )\d{3}\b) [\w.+-]* [\d@] (?:[\w@.+-]*\w)?""",
    re.VERBOSE | re.ASCII,
)


class Failure(NamedTuple):
    where: str  # the flow, the skill or the tags; or the target and the action
    error: Error
    at: datetime | None = None
    inputs: tuple[Any, ...] = ()  # whose names its error may repeat

    @property
    def kind(self) -> str:
        """The part of its cause that no mask changes, and that the index can therefore hold."""
        return codec.digest([self.where, self.error.code])[:_KIND_CHARS]

    @property
    def pattern(self) -> str:
        """The error's first line, without the numbers, ids and values that tell failures apart."""
        line = self.error.detail.strip()[: 4 * _MAX_PATTERN_CHARS].partition("\n")[0]
        if self.error.code == "task_timeout":  # where it stood when its time ran out is chance
            line = line.partition(_LAST_ERROR)[2] or line
        small = [each for each in self.inputs if len(codec.to_json(each)) <= _MAX_INPUT_BYTES]
        names = {each for each in _names_in(small) if each in line and each != line}
        for name in sorted(names, key=lambda each: (-len(each), each)):
            line = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "…", line, flags=re.ASCII)
        return _PARTICULAR.sub("…", line)[:_MAX_PATTERN_CHARS].rstrip()

    @property
    def cause(self) -> str:
        return self.kind + codec.digest(self.pattern)[:_KIND_CHARS]


def _names_in(value: Any) -> Iterator[str]:
    """Texts with a capital, or in another script. A plain word may be the error's own."""
    unread = [value]
    while unread:
        match each := unread.pop():
            case dict():
                unread += each.values()
            case list():
                unread += each
            case str() if len(each) > 1 and (not each.isascii() or each != each.lower()):
                yield each


def cause_term(cause: str) -> str:
    return facet("cause", cause[:_KIND_CHARS])


def facet(name: str, value: str) -> str:
    """A term that no word equals."""
    return f"{name} {value}"


def task_failure(record: TaskRecord) -> Failure | None:
    if record.error is None:
        return None
    request, tried = record.request, [each.skill_id for each in record.attempts[-1:]]
    where = request.flow or "".join(tried) or request.skill_id or ", ".join(request.tags)
    return Failure(where, record.error, record.finished_at, (request.payload, request.on_behalf_of))


def call_failure(record: CallRecord) -> Failure | None:
    if (error := record.failure) is None:
        return None
    ends = (each.started_at + timedelta(milliseconds=each.duration_ms) for each in record.attempts)
    return Failure(record.name, record.error or error, max(ends, default=None), (record.params,))


def task_texts(record: TaskRecord, mask: Mask | None = None) -> list[str]:
    request, error = record.request, record.error
    fields = [record.context.get("goal"), request.payload, error and error.detail]
    if mask:
        fields = mask.apply(msgspec.to_builtins(fields))
    fields += request.intent, request.labels, request.on_behalf_of, error and error.code
    return [_text_of(each) for each in fields if each]


def call_texts(record: CallRecord) -> list[str]:
    fields = [record.name, record.request_id, record.params, record.extra]
    fields += (record.error.code, record.error.detail) if record.error else ()
    return [_text_of(each) for each in fields if each]


def task_digests(record: TaskRecord, mask: Mask | None = None) -> str:
    return _digests(task_texts(record, mask), task_failure(record))


def call_digests(record: CallRecord) -> str:
    facets = {"action": record.action, "root_task_id": record.root_task_id}
    terms = [facet(name, value) for name, value in facets.items() if value]
    return _digests(call_texts(record), call_failure(record), *terms)


def _digests(texts: list[str], failure: Failure | None, *facets: str) -> str:
    terms = words.terms_of(" ".join(texts))
    terms.update(facets, [cause_term(failure.kind)] if failure else ())
    return words.digests(terms)


def _text_of(value: Any) -> str:
    """Keys and values, in order. Of a large value, the start of each part."""
    return _excerpt(codec.to_json(value), MAX_BYTES, _SHARED_LEVELS)


def _excerpt(data: bytes, room: int, levels: int) -> str:
    """An object's fields share the room, so that a long document does not hide the id beside it."""
    if len(data) <= room or not levels or not data.startswith(b"{"):
        return _unescaped(data[:room])
    fields = list(islice(_FIELDS.decode(data).items(), room // _LEAST_ROOM))
    parts = []
    for number, (key, value) in enumerate(sorted(fields, key=lambda field: len(field[1]))):
        share = room // (len(fields) - number)
        parts.append(f"{key[:share]} {_excerpt(bytes(value), share, levels - 1)}")
        room = max(room - min(len(key) + len(value), share), 0)
    return " ".join(parts)


def _unescaped(data: bytes) -> str:
    """Only quotes, backslashes and control characters are escaped, and all of those part words."""
    return (_ESCAPE.sub(b" ", data) if b"\\" in data else data).decode(errors="ignore")
