"""Each operation as a method, a path, one object of parameters, and where those go."""

import contextlib
import gc
import os
import re
import sys
import threading
from collections.abc import Iterator, Set
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from agent_reach_hosting.settings.layouts import (
    BODY,
    FILE_SCHEMA,
    Encoding,
    Layout,
    Parameter,
    ReplyForm,
    Style,
)
from agent_reach_hosting.settings.openapi_import.document import Document, Inexpressible
from agent_reach_hosting.settings.openapi_import.schemas import Schemas

_METHODS = "get", "post", "put", "patch", "delete"
_OTHER_METHODS = "head", "options", "trace"
_STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
}
# OpenAPI says to ignore the first three. The rest are the gateway's, or the connection's.
_NOT_THE_CALLERS = re.compile(
    "accept|content-type|authorization|idempotency-key|traceparent|cookie|host|connection|upgrade"
    "|expect|te|content-length|(accept|content|transfer)-encoding|proxy-.*|x-http-method.*"
)
_ENCODINGS: list[tuple[str, Encoding]] = [
    (r"application/json", "json"),
    (r"application/x-www-form-urlencoded", "form"),
    (r"multipart/form-data", "multipart"),
    (r".*[/+]json|(\*|application)/\*", "json"),
    (r"text/.*|.*[/+](xml|yaml|x-ndjson)", "json"),  # the caller gives the text
    (r"(?!multipart/).*", "binary"),
]
_BINARY_TYPE = re.compile(r"(image|audio|video|font)/.*|application/(octet-stream|pdf|g?zip|x-tar)")
_CONSTRAINTS = {"anyOf", "oneOf", "not", "if", "minProperties", "maxProperties", "propertyNames"}
_MAX_DESCRIPTION_CHARS = 1024
_SWITCH_INTERVAL_SEC = 0.0005
_LOADING = threading.Lock()


class Operation(NamedTuple):
    method: Any
    path: str
    description: str
    schema: dict[str, Any]
    encoding: Encoding
    layout: Layout
    reply: ReplyForm


class _Fields(NamedTuple):
    properties: dict[str, Any]
    required: list[str]
    is_open: bool
    is_exact: bool


def load(path: str, only: tuple[str, ...], fixed: frozenset[str]) -> dict[str, Operation | str]:
    """All operations by name. One that is wanted and cannot be an action has the reason instead.

    `fixed` has the target's own, such as `header x-api-key`. Raises OSError or ValueError.
    """
    with _LOADING:  # so that services in one process share the work
        status, latest = os.stat(path), _latest(path, only, fixed)
        version = status.st_ino, status.st_size, status.st_ctime_ns
        if version not in latest:
            latest.clear()
            with _sparing_other_threads():
                latest[version] = _load(path, only, fixed)
        return latest[version]


@contextlib.contextmanager
def _sparing_other_threads() -> Iterator[None]:
    """During a reload, the event loop waits for the GIL after each system call.

    It also waits for each garbage collection, which would walk the whole description in vain.
    """
    interval_sec, was_collecting = sys.getswitchinterval(), gc.isenabled()
    sys.setswitchinterval(_SWITCH_INTERVAL_SEC)
    gc.disable()
    try:
        yield
    finally:
        sys.setswitchinterval(interval_sec)
        if was_collecting:
            gc.enable()


@lru_cache(maxsize=64)
def _latest(*source: object) -> dict[object, dict[str, Operation | str]]:
    """Only the last version of a file is kept, as each may take tens of megabytes."""
    return {}


def _load(path: str, only: tuple[str, ...], fixed: frozenset[str]) -> dict[str, Operation | str]:
    document = Document(Path(path).read_bytes())
    importer, found = _Importer(document, fixed), dict[str, Operation | str]()
    for name, method, template, item in _operations(document):
        if name in found:
            found[name] = "several operations have this operationId"
        elif name not in only and "*" not in only:
            found[name] = "it is not in `only`"
        else:
            try:
                found[name] = importer.operation(method, template, item)
            except Inexpressible as reason:
                found[name] = str(reason)
            except RecursionError:
                found[name] = "its schemas are nested too deeply"
    return found


def _operations(document: Document) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    paths = document.root.get("paths")
    for template, item in paths.items() if isinstance(paths, dict) else ():
        try:
            item = document.resolved(item)
        except Inexpressible:
            yield template, "$ref", template, item
            continue
        for method in (each for each in item if each in _METHODS + _OTHER_METHODS):
            made_up = "_".join([method, *re.findall(r"\w+", template)])
            given = item[method].get("operationId") if isinstance(item[method], dict) else None
            yield str(given or made_up).strip(), method, template, item


class _Importer:
    def __init__(self, document: Document, fixed: frozenset[str]) -> None:
        self._document = document
        self._schemas = Schemas(document)
        self._fixed = fixed

    def operation(self, method: str, path: str, item: dict[str, Any]) -> Operation:
        item = self._document.resolved(item)
        path = path.partition("#")[0]  # which only tells operations on one path apart
        if method not in _METHODS:
            raise Inexpressible(f"the gateway sends no {method.upper()}")
        operation, used = self._document.resolved(item[method]), list[str]()
        encoding, layout, fields = self._body(method, operation, used)
        properties, required, parameters = {}, [], []
        for given in self._parameters(path, item, operation):
            key = name = given["name"]
            while key in properties or key in fields.properties:
                key = f"{given['in']}_{key}"
            content = next(iter(self._document.resolved(given.get("content")).values()), None)
            written = content if isinstance(content, dict) else given
            schema = self._schemas.convert(written.get("schema"), used)
            if isinstance(schema, dict) and isinstance(given.get("description"), str):
                schema["description"] = given["description"]
            properties[key] = schema
            required += [key] if given.get("required") is True or given["in"] == "path" else []
            style = Style("json") if content is not None else _style(given, given["in"])
            parameters.append(Parameter(key, name, given["in"], style))
        schema = {
            "type": "object",
            "properties": properties | fields.properties,
            "required": required + fields.required,
            "additionalProperties": fields.is_open,
        }
        words = (operation.get(key) for key in ("summary", "description"))
        description = "\n\n".join({each.strip(): None for each in words if isinstance(each, str)})
        return Operation(
            method.upper(),
            path,
            description[:_MAX_DESCRIPTION_CHARS],
            self._schemas.with_definitions(schema, used),
            encoding,
            Layout(tuple(parameters), **layout),
            "file" if self._gives_a_file(operation) else "data",
        )

    def _gives_a_file(self, operation: dict[str, Any]) -> bool:
        """All that it answers a success with is binary."""
        resolved = self._document.resolved
        try:
            replies = resolved(operation.get("responses"))
            successes = [resolved(replies[it]) for it in replies if str(it).startswith("2")]
            kinds = [each for it in successes for each in resolved(it.get("content")).items()]
            return bool(kinds) and all(
                _BINARY_TYPE.fullmatch(name)
                or ("json" not in name and self._is_binary(resolved(media).get("schema")))
                for name, media in kinds
            )
        except Inexpressible:  # a reply's schema is no reason to lose the operation
            return False

    def _parameters(self, path: str, *owners: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """An operation's own replace its path's."""
        in_path = re.findall(r"\{([^{}/]+)\}", path)
        in_query = parse_qs(path.partition("?")[2], keep_blank_values=True)
        fixed = self._fixed | {f"query {name}" for name in in_query}
        found: dict[tuple[str, str], dict[str, Any]] = {
            ("path", name): {"schema": {"type": "string"}} for name in in_path
        }
        for owner in owners:
            listed = owner.get("parameters")
            for each in map(self._document.resolved, listed if isinstance(listed, list) else ()):
                found[str(each.get("in")), str(each.get("name"))] = each
        for (place, name), given in found.items():
            if place not in _STYLES:
                if given.get("required") and "header cookie" not in self._fixed:
                    raise Inexpressible(f"it needs the parameter {name} in {place}")
            elif place == "header" and not re.fullmatch(r"[\w.-]+", name, re.ASCII):
                if given.get("required"):
                    raise Inexpressible(f"{name!r} is not a header's name")
            elif not (
                f"{place} {name.lower() if place == 'header' else name}" in fixed
                or (place == "header" and _NOT_THE_CALLERS.fullmatch(name.lower()))
                or (place == "path" and name not in in_path)
            ):
                yield given | {"in": place, "name": name}

    def _body(
        self, method: str, operation: dict[str, Any], used: list[str]
    ) -> tuple[Encoding, dict[str, Any], _Fields]:
        body = self._document.resolved(operation.get("requestBody"))
        content, is_required = self._document.resolved(body.get("content")), body.get("required")
        offered = [
            (name, encoding)
            for pattern, encoding in _ENCODINGS
            for name in content
            if re.fullmatch(pattern, name.partition(";")[0].strip().lower())
        ]
        if content and method == "get" and is_required:
            raise Inexpressible("it needs a body with GET")
        if not content or method == "get":
            return "json", {}, _Fields({}, [], False, True)
        if not offered:
            raise Inexpressible(f"its body is {' or '.join(content)}")
        name, encoding = offered[0]
        media = self._document.resolved(content[name])
        layout: dict[str, Any] = {"is_body_required": is_required is True}
        layout["media_type"] = name if encoding == "json" and "*" not in name else None
        if encoding == "binary":
            layout |= {"body": "whole", "media_type": None if "*" in name else name}
            return encoding, layout, _Fields({BODY: FILE_SCHEMA}, [BODY], False, True)
        is_text, schema = "json" not in name and "*" not in name, media.get("schema")
        if encoding == "json" and is_text:
            schema = {"type": "string", "description": f"The body, as {name}"}
        if (fields := self._fields(schema, used)) is None:
            if encoding != "json":
                raise Inexpressible(f"its body is {name}, but no object")
            whole = {BODY: self._schemas.convert(schema, used)}
            return encoding, layout | {"body": "whole"}, _Fields(whole, [BODY], False, True)
        if not fields.is_exact:
            own: list[str] = []
            exact = {"allOf": [self._schemas.convert(schema, own)]}
            layout["body_schema"] = self._schemas.with_definitions(exact, own)
        if encoding != "json":
            styled = self._document.resolved(media.get("encoding")).items()
            layout["field_styles"] = {
                field: _style(how, "query")
                for field, how in styled
                if isinstance(how, dict) and how.keys() & {"style", "explode"}
            }
        if encoding == "multipart":
            takes_many = dict(self._file_fields(schema))
            layout["file_fields"] = tuple(takes_many)
            for key in takes_many.keys() & fields.properties.keys():
                fields.properties[key] = _with_files(fields.properties[key], takes_many[key])
        return encoding, layout | {"body": "fields"}, fields

    def _fields(
        self, schema: Any, used: list[str], within: Set[int] = frozenset()
    ) -> _Fields | None:
        """Those of all its parts and branches. None unless it is always an object."""
        parts, read_only = self._schemas.parts_of(schema), self._schemas.read_only_in(schema)
        types = [each["type"] for each in parts if "type" in each]
        is_list = not types and any("items" in each for each in parts)
        if is_list or not all("object" in str(each) for each in types):
            return None
        found: dict[str, list[Any]] = {}
        required: list[str] = []
        is_open = any(each.get("additionalProperties") not in (None, False) for each in parts)
        is_open |= any("patternProperties" in each for each in parts)
        is_exact = not is_open and not any(each.keys() & _CONSTRAINTS for each in parts)
        for part in parts:
            own = {key: part[key] for key in ("properties", "required") if key in part}
            own = self._schemas.convert(own, used, read_only)
            for name, each in own.get("properties", {}).items():
                found.setdefault(name, []).append(each)
            required += own.get("required", [])
        properties = {name: _joined("allOf", each) for name, each in found.items()}
        for branches in self._choices(parts, within):
            inner = [self._fields(each, used, within | {*map(id, parts)}) for each in branches]
            objects = [each for each in inner if each is not None]
            if len(objects) < len(inner) and not types:
                return None
            for name in {name: None for each in objects for name in each.properties}:
                known = [each.properties[name] for each in objects if name in each.properties]
                properties.setdefault(name, _joined("anyOf", known))
            is_open |= any(each.is_open and each.properties for each in objects)
        properties |= {name: True for name in required if name not in properties}
        return _Fields(properties, [*dict.fromkeys(required)], is_open or not properties, is_exact)

    def _choices(self, parts: list[dict[str, Any]], within: Set[int]) -> Iterator[list[Any]]:
        """The branches of each `anyOf` and `oneOf`, but for null, which is no body at all.

        A parent may list the children that extend it. For a child, that choice has been made.
        """
        own = {*map(id, parts)}
        for part in (each for each in parts if id(each) not in within):
            for listed in (part.get("anyOf"), part.get("oneOf")):
                branches = [
                    self._document.at(each["$ref"]) if [*each] == ["$ref"] else each
                    for each in (listed if isinstance(listed, list) else ())
                    if isinstance(each, dict) and each.get("type") != "null"
                ]
                if branches and own.isdisjoint(map(id, branches)):
                    yield branches

    def _file_fields(self, schema: Any) -> Iterator[tuple[str, bool]]:
        """Each with whether it is a list of files."""
        for part in self._branches(schema):
            for name, each in self._document.resolved(part.get("properties")).items():
                if any(self._is_binary(it.get("items")) for it in self._branches(each)):
                    yield name, True
                elif self._is_binary(each):
                    yield name, False

    def _is_binary(self, schema: Any) -> bool:
        return any(
            "binary" in (it.get("format"), it.get("contentEncoding")) or "contentMediaType" in it
            for it in self._branches(schema)
        )

    def _branches(self, schema: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
        for part in self._schemas.parts_of(schema):
            yield part
            for listed in (part.get("anyOf"), part.get("oneOf")) if depth < 2 else ():
                for each in listed if isinstance(listed, list) else ():
                    yield from self._branches(each, depth + 1)


def _with_files(schema: Any, takes_many: bool) -> dict[str, Any]:
    """A file's content may still be given as text."""
    many = {
        "type": "array",
        "items": {"anyOf": [FILE_SCHEMA, {"type": "string"}]},
        "contains": FILE_SCHEMA,
    }
    hint = "A file as its JSON object, or the content itself as text. Never a path, an id or a URL."
    return {"anyOf": [many if takes_many else FILE_SCHEMA, schema], "description": hint}


def _joined(keyword: str, schemas: list[Any]) -> Any:
    distinct = [each for index, each in enumerate(schemas) if each not in schemas[:index]]
    return {keyword: distinct} if distinct[1:] else distinct[0]


def _style(given: dict[str, Any], place: str) -> Style:
    name = given.get("style", _STYLES[place][0])
    if name not in _STYLES[place]:
        raise Inexpressible(f"a {place} parameter has the style {name}")
    return Style(name, given.get("explode", name == "form") is True)
