"""JSON and msgpack, in and out.

Users' values are JSON whatever carried them. msgpack can say more (bytes, NaN, keys that are not
text) and less (no integer past 64 bits), so a msgpack body is held to JSON's rules on the way in.
"""

import hashlib
import math
import re
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

import msgpack
import msgspec

from agent_reach.protocol import tolerance
from agent_reach.protocol.errors import InvalidRequest, invalid_field

T = TypeVar("T")

JSON = "application/json"
MSGPACK = "application/msgpack"


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # a pydantic model
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, str):  # a subclass, such as the text of a LangChain message
        return str.__str__(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent as JSON")


to_json = msgspec.json.Encoder(enc_hook=_plain).encode
# Equal values give equal bytes, whatever the order of their keys.
to_sorted_json = msgspec.json.Encoder(enc_hook=_plain, order="sorted").encode


def digest(value: Any) -> str:
    return hashlib.sha256(to_sorted_json(value)).hexdigest()[:32]


def to_msgpack(value: Any) -> bytes:
    """Raises OverflowError for an integer past 64 bits."""
    packed: bytes = msgpack.packb(msgspec.to_builtins(value))
    return packed


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


def from_json(data: bytes, kind: type[T]) -> T:
    """Decode what Agent-Reach wrote, in any version. Requests go through `parse`."""
    try:
        value: T = _decoder(kind).decode(data)  # type: ignore[arg-type]  # classes are hashable
    except msgspec.ValidationError:
        return read(msgspec.json.decode(data), kind)
    return value


def from_msgpack(data: bytes, kind: type[T]) -> T:
    """Decode what Agent-Reach wrote, in any version. Raises ValueError if it is damaged."""
    try:
        return read(_unpack(data), kind)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read(value: Any, kind: type[T]) -> T:
    """`from_json` for a value that is decoded already. Raises ValueError."""
    converted: T = tolerance.convert(value, kind)
    return converted


def parse(data: bytes, kind: type[T], max_nesting: int, *, packed: bool = False) -> T:
    """Decode a body from outside, or raise InvalidRequest with the cause and the field."""
    try:
        if packed:
            value = _unpack(data)
            _check_values(value, max_nesting)
            return msgspec.convert(value, kind)
        data = data.removeprefix(b"\xef\xbb\xbf")
        if data.count(b"[") + data.count(b"{") > max_nesting:  # else it cannot be too deep
            _check_values(msgspec.json.decode(data), max_nesting)
        return _decoder(kind).decode(data)  # type: ignore[arg-type, no-any-return]
    except (RecursionError, msgpack.StackError):
        raise _too_deep(max_nesting) from None
    except msgspec.ValidationError as error:
        raise refusal(error) from None
    except ValueError as error:
        detail = f"the body is not valid {'msgpack' if packed else 'JSON'}: {error}"
        raise InvalidRequest("malformed_body", detail.rstrip(": "), status=400) from None


def convert(value: Any, kind: type[T], under: str = "") -> T:
    """Check a value that is decoded already, or raise InvalidRequest with the field."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise refusal(error, under) from None


def refusal(error: msgspec.ValidationError, under: str = "") -> InvalidRequest:
    """Turn msgspec's `message - at $.a[0]` into an error that points at the field."""
    detail, _, where = str(error).partition(" - at `$")
    path = re.findall(r"\w+", where)
    if field := re.search(r"(?:required|unknown) field `(.*)`$", detail):
        path.append(field[1])
    return invalid_field(under + pointer(path), detail[:300])


def pointer(path: Iterable[str | int]) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def _unpack(data: bytes) -> Any:
    """`unpackb` makes room for whatever length an array claims, so first see that all is there."""
    msgspec.msgpack.decode(data, type=msgspec.Raw)
    return msgpack.unpackb(data)


def _check_values(value: Any, max_nesting: int) -> None:
    level = [value]
    for _ in range(max_nesting):
        below: list[Any] = []
        for item in level:
            if type(item) is list:
                below += item
            elif type(item) is dict:
                if bytes in map(type, item):
                    raise invalid_field("", "a key is binary, which JSON cannot hold")
                below += item.values()
            else:
                _check_scalar(item)
        if not below:
            return
        level = below
    for item in level:
        if type(item) in (list, dict):
            raise _too_deep(max_nesting)
        _check_scalar(item)


def _check_scalar(item: Any) -> None:
    if type(item) is float:
        if not math.isfinite(item):
            raise invalid_field("", f"the body holds {item}, which JSON cannot hold")
    elif item is not None and not isinstance(item, str | int):
        raise invalid_field("", f"the body holds {type(item).__name__}, which JSON cannot hold")


def _too_deep(max_nesting: int) -> InvalidRequest:
    detail = f"the body is nested deeper than limits.max_nesting ({max_nesting})"
    return invalid_field("", detail, code="nested_too_deep")
