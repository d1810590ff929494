"""Large values are written once, by digest, and the documents that hold them refer to them.

Rewriting a whole record at each commit costs a chain of n hops n² outputs. Keeping each field in a
column of its own would mend that only for the fields that someone has thought of.

A stored document is JSON with holes. A reference stands between NUL bytes, which JSON cannot hold,
so no user's value can pass for one, and filling the holes needs no parsing.
"""

import hashlib
import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import fields, replace

from agent_reach.protocol import codec
from agent_reach.protocol.tasks import Hold
from agent_reach_router.journal.script import MAX_BATCH, Row, Script, Sql, SqlValues

_SMALL_DOCUMENT_BYTES = 4096
_SMALL_VALUE_BYTES = 1024
# A large part of a value is stored apart too, since the next hop often passes it on unchanged.
_MAX_DEPTH = 4
_FEW_PARTS = 64
_REFERENCE = re.compile(rb"\0(\w{32}) (\d+)\0")  # the digest, and the size when filled in
_USERS_TYPES = Any, dict[str, Any], dict[str, Any] | None


class Values:
    """Encodes the documents of one holder: a tree, or a call."""

    __slots__ = ("_encoded", "_stored", "_unsaved", "used")

    def __init__(self, stored: Collection[str] = ()) -> None:
        self.used: set[str] = set()
        self._stored = stored
        self._unsaved: list[Row] = []
        # By identity, which is safe as no user's value is ever changed in place.
        self._encoded: dict[int, tuple[Any, Raw]] = {}

    def encode(self, document: Any) -> bytes:
        if not self.used and len(whole := codec.to_json(document)) <= _SMALL_DOCUMENT_BYTES:
            return whole
        return codec.to_json(
            self._refer(document) if type(document) is dict else self._walk(document)
        )

    def encode_value(self, value: Any) -> bytes:
        """For a user's value that is a document by itself."""
        return codec.to_json(self._refer(value))

    def take_unsaved(self, holder: str) -> list[Row]:
        """They must be committed with the documents that have been encoded since the last time."""
        unsaved, self._unsaved = self._unsaved, []
        return [(holder, *each) for each in unsaved]

    def _walk(self, node: Any) -> Any:
        """Our own structs change from commit to commit, so they stay in their document."""
        if type(node) is list:
            return [self._walk(each) for each in node]
        if not isinstance(node, Struct):
            return node
        if isinstance(node, Hold) and node.kind == "possible_repeat":
            return node  # it quotes calls of other trees, and their erasure must find it
        parts = {}
        for name, is_users in _fields_of(type(node)).items():
            part = getattr(node, name)
            parts[name] = self._refer(part) if is_users else self._walk(part)
        return replace(node, **parts)

    def _refer(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, Struct):
            return self._walk(value)
        if known := self._encoded.get(id(value)):
            return known[1]
        if not isinstance(value, dict | list | str):
            return value
        if (size := len(data := codec.to_json(value))) <= _SMALL_VALUE_BYTES:
            return value
        if depth < _MAX_DEPTH and len(value) <= max(_FEW_PARTS, size // _SMALL_VALUE_BYTES):
            if isinstance(value, dict):
                data = codec.to_json({key: self._refer(value[key], depth + 1) for key in value})
            elif isinstance(value, list):
                data = codec.to_json([self._refer(each, depth + 1) for each in value])
        if len(data) > _SMALL_VALUE_BYTES:
            digest = hashlib.sha256(data).hexdigest()[:32]
            if digest not in self.used and digest not in self._stored:
                self._unsaved.append((digest, data))
            self.used.add(digest)
            data = b"\0%b %d\0" % (digest.encode(), size)
        self._encoded[id(value)] = value, Raw(data)
        return Raw(data)


def bytes_referred_to(document: bytes) -> int:
    return sum(int(size) for _, size in _REFERENCE.findall(document)) if 0 in document else 0


def outline(document: bytes) -> bytes:
    """With `{}` for each large value, for readers that have no use for those."""
    return _REFERENCE.sub(b"{}", document)


def read(holder: str, documents: Iterable[bytes]) -> Script[tuple[list[bytes], set[str]]]:
    """The documents with their holes filled, and the digests of all that it took."""
    found: dict[str, bytes] = {}
    unread = documents = list(documents)
    while digests := [*{each for text in unread for each in _digests_in(text)} - found.keys()]:
        for start in range(0, len(digests), MAX_BATCH):
            rows = yield Sql(
                "SELECT digest, data FROM large_values WHERE holder = ? AND digest IN ?",
                (holder, digests[start : start + MAX_BATCH]),
            )
            found.update((row[0], row[1]) for row in rows)
        unread = [found[each] for each in digests]

    def filled(text: bytes) -> bytes:
        return _REFERENCE.sub(lambda it: filled(found[it[1].decode()]), text) if 0 in text else text

    return list(map(filled, documents)), set(found)


def read_one(holder: str, document: bytes) -> Script[bytes]:
    return (yield from read(holder, [document]))[0][0] if 0 in document else document


def add(rows: list[Row]) -> Script[None]:
    if rows:
        yield SqlValues("INSERT INTO large_values {values} ON CONFLICT DO NOTHING", rows)


def remove(holder: str, digests: Iterable[str]) -> Script[None]:
    rows = [(holder, each) for each in digests]
    yield SqlValues("DELETE FROM large_values WHERE holder = ? AND digest = ?", rows)


def remove_all(holders: list[str]) -> Script[None]:
    yield Sql("DELETE FROM large_values WHERE holder IN ?", [holders])


def _digests_in(text: bytes) -> list[str]:
    return [digest.decode() for digest, _ in _REFERENCE.findall(text)] if 0 in text else []


@cache
def _fields_of(kind: type[Struct]) -> dict[str, bool]:
    """For each, whether it holds a user's value."""
    return {each.name: each.type in _USERS_TYPES for each in fields(kind)}
