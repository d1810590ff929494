"""A request's body on the wire: JSON, a form, multipart, or text that the caller has written."""

from typing import Any

from aiohttp import MultipartWriter
from aiohttp.payload import BytesPayload, Payload

from agent_reach.protocol import codec
from agent_reach_router.gateway import styles
from agent_reach_router.gateway.rules import Plan

_FORM = "application/x-www-form-urlencoded"
_IN_QUOTES = {code: f"%{code:02X}" for code in (*range(32), 127, *b'"\\')}


def payload_of(plan: Plan) -> Payload | None:
    """A new one for each request."""
    media_type = (plan.layout and plan.layout.media_type) or codec.JSON
    if plan.body is None:
        return None
    if plan.encoding == "multipart":
        return _multipart(plan)
    if plan.encoding == "form":
        found = [pair for each in plan.body.items() for pair in _form_pairs(plan, *each)]
        return BytesPayload(styles.joined(found).encode(), content_type=_FORM)
    is_written = "json" not in media_type.lower() and isinstance(plan.body, str)
    data = plan.body.encode() if is_written else codec.to_json(plan.body)
    return BytesPayload(data, content_type=media_type)


def _form_pairs(plan: Plan, name: str, value: Any) -> list[styles.Pair]:
    """With no description to go by, nested values take the brackets that most servers read."""
    if plan.layout:
        return [*styles.pairs(name, value, plan.layout.field_styles.get(name, styles.PLAIN))]
    is_nested = any(isinstance(each, dict | list) for each in _items(value))
    return [*styles.pairs(name, value, styles.BRACKETS if is_nested else styles.PLAIN)]


def _multipart(plan: Plan) -> MultipartWriter:
    writer = MultipartWriter("form-data")
    for name, value in plan.body.items():
        is_file = plan.layout is not None and name in plan.layout.file_fields
        for each in _items(value):
            kind = codec.JSON if isinstance(each, dict | list) else "text/plain; charset=utf-8"
            part = BytesPayload(styles.text_of(each).encode(), content_type=kind)
            _add_part(writer, part, name, name if is_file else None)
    return writer


def _add_part(writer: MultipartWriter, part: Payload, name: str, filename: str | None) -> None:
    """Names are quoted as browsers do it, so `files[0]` and `résumé.pdf` arrive as they are."""
    named = {"name": name} | ({"filename": filename} if filename else {})
    fields = (f'{key}="{text.translate(_IN_QUOTES)}"' for key, text in named.items())
    part.headers["Content-Disposition"] = "; ".join(["form-data", *fields])
    writer.append_payload(part)


def _items(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, list) else [value]) if each is not None]
