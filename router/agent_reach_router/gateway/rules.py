"""Step 2, rules: the request that server.yaml makes of an action and its parameters."""

import difflib
import re
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from msgspec import Struct
from yarl import URL

from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRequest
from agent_reach.protocol.errors import FieldError, InvalidRequest, NotFound, invalid_field
from agent_reach.protocol.files import FILE_ID, FILE_KEY, is_reference, references_in
from agent_reach_hosting.schemas import Schema
from agent_reach_hosting.settings.layouts import (
    BODY,
    Encoding,
    Layout,
    Parameter,
    Place,
    ReplyForm,
    Style,
)
from agent_reach_hosting.settings.targets import (
    IN_QUERY,
    PLACEHOLDER,
    Action,
    ImportedAction,
    Target,
)
from agent_reach_router.gateway import collisions, styles
from agent_reach_router.gateway.styles import Pair

_KEPT_IN_PATHS = "/%:@!$&'()*+,;="
_MAX_REFERENCE_CHARS = 512
_MAX_URL_BYTES = 16 * 1024
_MAX_ACTIONS_IN_AN_ERROR = 20
_SIMPLE = Style("simple")


class Plan(Struct, frozen=True):
    target: Target
    method: str
    url: URL
    body: Any  # as JSON, or None for no body
    is_read: bool = False
    safe_to_repeat: bool = False
    holds_repeats: bool = True
    headers: dict[str, str] = {}  # from its parameters
    encoding: Encoding = "json"
    layout: Layout | None = None
    reply: ReplyForm = "data"


def plan(target: Target, body: dict[str, Any], *, checks_schema: bool = True) -> Plan:
    if target.api:
        detail = f"{target.id} serves models; send its requests to /models/{target.id}"
        raise InvalidRequest("model_target", detail)
    if target.actions is None:
        return Plan(
            target, "POST", target.url, body, False, target.idempotent, not target.idempotent
        )
    action, params = _action(target.actions, target.id, body), body.get("params", {})
    layout = action.layout if isinstance(action, ImportedAction) else None
    if isinstance(params, list) and layout and layout.body == "whole":
        params = {BODY: params}
    if not isinstance(params, dict) and not (isinstance(params, list) and _takes_a_list(action)):
        raise invalid_field("/params", "must be an object")
    if checks_schema:
        _check(action.schema, params)
    named = params if isinstance(params, dict) else {}
    template, _, query = action.path.partition("?")
    parameters = _parameters(template, query, layout)
    taken = {each.key for each in parameters}
    rest = {name: value for name, value in named.items() if name not in taken}
    given = [(each, named[each.key]) for each in parameters if named.get(each.key) is not None]
    pairs = [(it.key, styles.pairs(it.name, v, it.style)) for it, v in given if it.place == "query"]
    has_body = layout.body if layout else action.method not in ("GET", "DELETE")
    if checks_schema:
        flat = [(it, value) for it, value in given if it.place == "query"]
        _check_names(action, flat + _flat_fields(action, layout, rest, bool(has_body)), layout)
    if has_body:
        sent = _body(action, layout, rest, bool(taken)) if params is named else params
    else:
        sent = None
        pairs += [(name, styles.pairs(name, value, styles.PLAIN)) for name, value in rest.items()]
    if checks_schema and layout and sent is not None:
        _check(layout.body_validator, _as_described(sent, layout))
    if action.encoding in ("form", "multipart") and isinstance(sent, dict):
        _check_files(sent, action.encoding, layout.file_fields if layout else ())
    path = _fill(template, {it.name: it for it in parameters if it.place == "path"}, named, layout)
    in_query = [(key, pair) for key, found in pairs for pair in found]
    is_safe = action.is_read or action.idempotent or target.idempotent
    return Plan(
        target,
        action.method,
        _url(target.url, path, query and IN_QUERY.sub("", query), in_query),
        sent,
        action.is_read,
        is_safe,
        action.on_possible_repeat == "hold" and not is_safe,
        {it.name: _header(it, value) for it, value in given if it.place == "header"},
        action.encoding,
        layout,
        action.reply or "data",
    )


def _check(schema: Schema | None, value: Any) -> None:
    if schema and not schema.accepts(value):
        errors = [FieldError(f"/params{it.pointer}", it.detail) for it in schema.errors(value)]
        raise InvalidRequest("invalid_params", "; ".join(map(str, errors)), errors=errors)


def _as_described(body: Any, layout: Layout) -> Any:
    """To an OpenAPI description, a file is a string."""

    def text(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(text, value)]
        return value[FILE_KEY] if is_reference(value) else value

    if not layout.file_fields:
        return body
    return body | {name: text(body[name]) for name in layout.file_fields if name in body}


def _check_files(body: dict[str, Any], encoding: Encoding, file_fields: tuple[str, ...]) -> None:
    """Where its bytes cannot go, the target would get a file's reference in their place."""
    for name, value in body.items():
        for each in value if isinstance(value, list) else [value]:
            if references_in(each) and not (encoding == "multipart" and is_reference(each)):
                raise _refusal(name, "a file can only be a whole field of a multipart body")
            is_short_text = isinstance(each, str) and len(each) < _MAX_REFERENCE_CHARS
            if name in file_fields and is_short_text and FILE_ID.search(each):
                raise _refusal(name, "text is sent as the content; give the file's JSON object")


def _flat_fields(
    action: Action, layout: Layout | None, rest: dict[str, Any], has_body: bool
) -> list[tuple[Parameter, Any]]:
    """Of the parameters that have no place of their own, those that go in a query or a form."""
    if has_body and action.encoding == "json":
        return []
    place: Place = "form" if has_body else "query"
    is_form = has_body and action.encoding == "form"
    own = layout.field_styles if layout and is_form else {}
    usual = styles.BRACKETS if is_form and not layout else styles.PLAIN
    return [(Parameter(key, key, place, own.get(key, usual)), rest[key]) for key in rest]


def _check_names(action: Action, flat: list[tuple[Parameter, Any]], layout: Layout | None) -> None:
    if flat:
        schema = action.params_schema if isinstance(action.params_schema, dict) else {}
        described = {*schema.get("properties", ())}
        described.update(each.name for each in (layout.parameters if layout else ()))
        if collision := collisions.first_in(flat, described):
            raise _refusal(*collision)


def _takes_a_list(action: Action) -> bool:
    """A list would pass a schema that describes an object and does not say so."""
    if isinstance(it := action.params_schema, dict) and it.keys() & {"properties", "required"}:
        return False
    return _may_send_a_list(action)


def _may_send_a_list(action: Action) -> bool:
    is_json = action.method not in ("GET", "DELETE") and action.encoding == "json"
    return is_json and not isinstance(action, ImportedAction)


def _parameters(template: str, query: str, layout: Layout | None) -> list[Parameter]:
    """Those that go anywhere but in the body."""
    found = [*layout.parameters] if layout else []
    if "{" in template:
        described = {each.name for each in found if each.place == "path"}
        names = (each for each in PLACEHOLDER.findall(template) if each not in described)
        found += [Parameter(name, name, "path", _SIMPLE) for name in names]
    if query:
        named = IN_QUERY.findall(query)
        found += [Parameter(key, unquote(name), "query", styles.PLAIN) for name, key in named]
    return found


def _body(action: Action, layout: Layout | None, rest: dict[str, Any], has_others: bool) -> Any:
    if action.encoding == "binary":
        if rest.keys() != {BODY} or not is_reference(rest[BODY]):
            raise _refusal(
                BODY, "must be a file, and the only parameter that the path does not take"
            )
        return rest[BODY]
    if layout is None:
        is_list = has_others and len(rest) == 1 and isinstance(rest.get(BODY), list)
        return rest[BODY] if is_list and _may_send_a_list(action) else rest
    if layout.body == "fields":
        return rest if rest or layout.is_body_required else None
    if action.encoding != "json":
        raise invalid_field("/params", f"this body cannot be sent as {action.encoding}")
    return rest.get(BODY)


def _header(parameter: Parameter, value: Any) -> str:
    if not (text := styles.in_header(value, parameter.style)).isprintable():
        raise _refusal(parameter.key, "a header cannot hold an unprintable character")
    return text


def _refusal(key: str, detail: str) -> InvalidRequest:
    return invalid_field(codec.pointer(["params", key]), detail, "invalid_params")


def _action(actions: dict[str, Action], target_id: str, body: dict[str, Any]) -> Action:
    for key in body.keys() - CallRequest.__struct_fields__:
        raise invalid_field(
            codec.pointer([key]), "is not a field of a call; parameters go in params"
        )
    if (name := body.get("action")) in actions:
        return actions[name]
    names = [*actions]
    if len(names) > _MAX_ACTIONS_IN_AN_ERROR:
        names = [*difflib.get_close_matches(name or "", names, cutoff=0), "…"]
    if name is None:
        raise invalid_field("/action", f"{target_id} needs one of: {', '.join(names)}")
    raise NotFound(
        "unknown_action", f"{target_id} has no action {name!r}, only: {', '.join(names)}"
    )


def _fill(
    template: str, parameters: dict[str, Parameter], params: dict[str, Any], layout: Layout | None
) -> str:
    """No value can move the request out of its path, even at a server that decodes it too early."""
    pieces = PLACEHOLDER.split(template)
    for index, piece in enumerate(pieces):
        if index % 2 == 0:
            pieces[index] = quote(piece, safe=_KEPT_IN_PATHS)
            continue
        value = params.get((parameter := parameters[piece]).key)
        pieces[index] = text = styles.in_path(piece, value, parameter.style)
        if value is None or not text or not (layout or type(value) in (str, int)):
            raise _refusal(parameter.key, "the action's path needs this, as text or a whole number")
        if {".", ".."} & set(re.split(r"[/\\;]", unquote(text))):
            raise _refusal(parameter.key, "a dot segment would move the request elsewhere")
    return "".join(pieces)


def _url(base: URL, path: str, fixed_query: str, given: list[tuple[str, Pair]]) -> URL:
    """Each pair comes with the key of its parameter."""
    fixed = [*base.query.items(), *parse_qsl(fixed_query, keep_blank_values=True)]
    for key in (key for key, (name, _) in given if name in dict(fixed)):
        raise _refusal(key, "is set by the target's rules")
    path = f"{base.raw_path.rstrip('/')}/{path.removeprefix('/')}" if path else base.raw_path
    escaped = [(name, styles.escaped(value)) for name, value in fixed]
    query = styles.joined(escaped + [pair for _, pair in given])
    if len(path) + len(query) > _MAX_URL_BYTES:
        detail = f"would make a URL of more than {_MAX_URL_BYTES} bytes"
        raise invalid_field("/params", detail, "invalid_params")
    return URL.build(
        scheme=base.scheme,
        authority=base.raw_authority,
        path=path,
        query_string=query,
        encoded=True,
    )
