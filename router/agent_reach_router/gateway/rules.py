"""Step 2, rules: the request that server.yaml makes of an action and its parameters."""

import re
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from msgspec import Struct
from yarl import URL

from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRequest
from agent_reach.protocol.errors import FieldError, InvalidRequest, NotFound, invalid_field
from agent_reach_hosting.settings.targets import PLACEHOLDER, Action, Target

_KEPT_IN_PATHS = "/%:@!$&'()*+,;="
_MAX_URL_BYTES = 16 * 1024


class Plan(Struct, frozen=True):
    target: Target
    method: str
    url: URL
    body: Any  # JSON, or None for no body
    is_read: bool = False
    safe_to_repeat: bool = False
    holds_repeats: bool = True


def plan(target: Target, body: dict[str, Any], *, checks_schema: bool = True) -> Plan:
    if target.api:
        detail = f"{target.id} serves models; send its requests to /models/{target.id}"
        raise InvalidRequest("model_target", detail)
    if target.actions is None:
        return Plan(
            target, "POST", target.url, body, False, target.idempotent, not target.idempotent
        )
    action, params = _action(target.actions, target.id, body), body.get("params", {})
    if not isinstance(params, dict):
        raise invalid_field("/params", "must be an object")
    if checks_schema and action.schema and not action.schema.accepts(params):
        errors = [
            FieldError(f"/params{each.pointer}", each.detail)
            for each in action.schema.errors(params)
        ]
        raise InvalidRequest("invalid_params", "; ".join(map(str, errors)), errors=errors)
    template, _, fixed_query = action.path.partition("?")
    in_path = PLACEHOLDER.findall(template)
    rest = {name: value for name, value in params.items() if name not in in_path}
    has_body = action.method not in ("GET", "DELETE")
    url = _url(target.url, _fill(template, params), fixed_query, {} if has_body else rest)
    is_safe = action.is_read or action.idempotent or target.idempotent
    return Plan(
        target,
        action.method,
        url,
        rest if has_body else None,
        action.is_read,
        is_safe,
        action.on_possible_repeat == "hold" and not is_safe,
    )


def _action(actions: dict[str, Action], target_id: str, body: dict[str, Any]) -> Action:
    for key in body.keys() - CallRequest.__struct_fields__:
        raise invalid_field(
            codec.pointer([key]), "is not a field of a call; parameters go in params"
        )
    name = body.get("action")
    if name is None:
        raise invalid_field("/action", f"{target_id} needs one of: {', '.join(actions)}")
    if name not in actions:
        raise NotFound(
            "unknown_action", f"{target_id} has no action {name!r}, only: {', '.join(actions)}"
        )
    return actions[name]


def _fill(template: str, params: dict[str, Any]) -> str:
    """No value can move the request out of its path, even at a server that decodes it too early."""
    pieces = PLACEHOLDER.split(template)
    for index, piece in enumerate(pieces):
        if index % 2 == 0:
            pieces[index] = quote(piece, safe=_KEPT_IN_PATHS)
            continue
        value, where = params.get(piece), codec.pointer(["params", piece])
        if type(value) not in (str, int) or value == "":
            raise invalid_field(
                where, "the action's path needs this, as text or a whole number", "invalid_params"
            )
        if {".", ".."} & set(re.split(r"[/\\;]", str(value))):
            raise invalid_field(
                where, "a dot segment would move the request elsewhere", "invalid_params"
            )
        pieces[index] = quote(str(value), safe="")
    return "".join(pieces)


def _url(base: URL, path: str, fixed_query: str, params: dict[str, Any]) -> URL:
    fixed = [*base.query.items(), *parse_qsl(fixed_query, keep_blank_values=True)]
    for name in params.keys() & dict(fixed).keys():
        raise invalid_field(
            codec.pointer(["params", name]), "is set by the target's rules", "invalid_params"
        )
    given = [
        (name, item if isinstance(item, str) else codec.to_json(item).decode())
        for name, value in params.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]
    path = f"{base.raw_path.rstrip('/')}/{path.removeprefix('/')}" if path else base.raw_path
    query = urlencode(fixed + given, quote_via=quote)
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
