"""Read server.yaml as it was typed.

YAML guesses types: `no` is false, `012345` is octal, `1.10` is 1.1. So the file is only parsed into
nodes, whose scalars are still text and know their line, and each setting decides what they mean.
"""

import codecs
import difflib
import os
import re
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

import msgspec
import yaml

from agent_reach.protocol.errors import AgentReachError
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings.approvals import Approval
from agent_reach_hosting.settings.sections import (
    GUARD,
    MAYBE_PATH,
    MAYBE_URL,
    PATH,
    SECRET,
    BadValue,
    Section,
)
from agent_reach_hosting.variables import Use, expand, may_be_empty

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_PLAIN_TAG = re.compile(r"tag:yaml.org,2002:(str|int|float|bool|null|timestamp|value|map|seq)")
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")
# Spaces that come with text from a web page, and that YAML takes for letters.
_ODD_SPACE = r"[\xa0\u1680\u2000-\u200b\u202f\u205f\u3000]"
_ODD_SPACE_PLACES = {
    "is in the indentation": re.compile(rf"^[ -]*{_ODD_SPACE}"),
    "follows the colon": re.compile(rf"^[^#]*:{_ODD_SPACE}"),
}
_STEP = re.compile(r"flows\[\d+\]\.steps\[\d+\]")
_CONSTANT: Any = bool | int | float
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class SettingsError(AgentReachError):
    def __init__(self, detail: str) -> None:
        super().__init__("bad_settings", detail, status=422)


def load(
    path: Path, environ: Mapping[str, str] = os.environ, *, may_be_empty: bool = True
) -> Settings:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    if not may_be_empty and not content.strip():
        raise SettingsError(f"{path} is empty; is it still being written?")
    folder = path.absolute().parent
    settings = parse(content, str(path), environ, folder)
    return msgspec.structs.replace(settings, data_dir=_under(folder, settings.data_dir))


def parse(content: bytes, name: str, environ: Mapping[str, str], folder: Path = Path()) -> Settings:
    try:
        roots = [each for each in yaml.compose_all(content, yaml.SafeLoader) if each.tag != _NULL]
        if not roots:
            return Settings()
        if roots[1:]:
            where = f"{name}, line {roots[1].start_mark.line + 1}"
            raise SettingsError(f"{where}: a second document begins; remove the --- above it")
        root = roots[0]
        settings: Settings = _Reader(name, environ, folder).read(root, Settings, "")
        return settings
    except SettingsError as error:
        raise SettingsError(error.detail + _pasting_hint(content)) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"{error.problem}{_hint(error, content)}"
        if "alias" in f"{error.context} {error.problem}":  # which it would quote, secret or not
            problem = "no anchor has this name; put a value that starts with * in quotes"
        raise SettingsError(f"{name}, line {line}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        detail = f"{error.reason} at byte {error.position}; save the file as UTF-8"
        raise SettingsError(f"{name}: {detail}") from None
    except RecursionError:
        raise SettingsError(f"{name}: nested too deeply") from None


def _under(folder: Path, path: str) -> str:
    return str(folder / os.path.expanduser(path))


def _is_path(folder: Path, name: str) -> bool:
    return name.startswith((".", "~")) or os.path.isdir(folder / name)


def _hint(error: yaml.MarkedYAMLError, content: bytes) -> str:
    problem, mark = str(error.problem), error.problem_mark
    if "got '{'" in problem:
        return "; inside [ ] or { }, put ${VAR} in quotes"
    if "'@'" in problem or "'%'" in problem:
        return "; put the value in quotes"
    if "'\\t'" in problem and mark:
        line = "".join(_lines(content)[mark.line : mark.line + 1])
        if not line[mark.column :].strip():
            return "; remove the tab at the end of the line"
        if line[: mark.column].strip():
            return f"; type a space for the tab in column {mark.column + 1}"
        return "; indent with spaces, not tabs"
    return _pasting_hint(content)


def _pasting_hint(content: bytes) -> str:
    if content.lstrip().startswith(b"```"):
        return "; remove Markdown's ``` lines"
    for number, line in enumerate(_lines(content), 1):
        for place, pattern in _ODD_SPACE_PLACES.items():
            if pattern.search(line):
                return f"; on line {number}, a no-break space {place}; type a plain one"
    return ""


def _lines(content: bytes) -> list[str]:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines()


class _Reader:
    def __init__(self, name: str, environ: Mapping[str, str], folder: Path) -> None:
        self._name = name
        self._folder = folder
        self._environ = environ
        self._seen: dict[str, yaml.Node] = {}  # by path, for complaints that come later

    def read(self, node: yaml.Node, kind: Any, path: str) -> Any:
        self._seen[path] = node
        self._check_tag(node, path)
        kind = _without_none(kind)
        if get_origin(kind) is tuple:
            if isinstance(node, yaml.ScalarNode) and "," in self._text(node, path):
                self._fail(node, path, "put a list in [ ], with quotes round an item's own comma")
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            member = get_args(kind)[0]
            return tuple(self.read(item, member, f"{path}[{i}]") for i, item in enumerate(items))
        if get_origin(kind) is dict:
            key_kind, member = get_args(kind)
            return {
                self._scalar(key_node, key_kind, path): (
                    ""
                    if SECRET in get_args(member)
                    and self._is_left_out(value, member, f"{path}.{key}")
                    else self.read(value, member, f"{path}.{key}")
                )
                for key, (key_node, value) in self._pairs(node, path, str.strip).items()
            }
        if kind is Any:
            return self._json(node, path)
        if isinstance(kind, type) and issubclass(kind, Section):
            return self._section(node, kind, path)
        return self._scalar(node, kind, path)

    def _section(self, node: yaml.Node, kind: type[Section], path: str) -> Section:
        fields = {field.name: field for field in msgspec.structs.fields(kind)}
        prefix = f"{path}." if path else ""
        values = {}
        if path and not isinstance(node, yaml.MappingNode):
            self._fail(
                node, path, f"expected `key: value` lines, such as `{next(iter(fields))}: …`"
            )
        for key, (key_node, value) in self._pairs(node, path, _folded).items():
            if key.startswith("x-"):  # as in Compose, a place for anchors
                continue
            if key not in fields:
                nearest = difflib.get_close_matches(key, fields, n=1, cutoff=0)[0]
                self._fail(key_node, path, f"unknown key {key!r}; the nearest is {nearest!r}")
            if not fields[key].required and self._is_left_out(
                value, fields[key].type, prefix + key
            ):
                continue
            if value.tag != _NULL or not _may_be_blank(fields[key].type, value):
                values[key] = self.read(value, fields[key].type, prefix + key)
        for field in fields.values():
            if field.required and field.name not in values:
                self._fail(node, path, f"the key {field.name!r} is missing")
        try:
            return kind(**values)
        except BadValue as error:
            self._fail(self._seen.get(prefix + error.key, node), prefix + error.key, str(error))
        except ValueError as error:
            self._fail(node, path, str(error))

    def _is_left_out(self, node: yaml.Node, kind: Any, path: str) -> bool:
        """An optional variable, such as `${PROXY:-}`, that gives a single setting nothing."""
        kind = _without_none(kind)
        if kind is Any or get_origin(kind) in (tuple, dict):
            return False
        is_optional = isinstance(node, yaml.ScalarNode) and may_be_empty(node.value)
        return is_optional and not self._text(node, path, _use_of(kind))

    def _json(self, node: yaml.Node, path: str) -> Any:
        """A value of the user's own. Only what JSON would read as a number or a constant is one."""
        self._seen[path] = node
        if isinstance(node, yaml.SequenceNode):
            return [self._json(item, f"{path}[{i}]") for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            pairs = self._pairs(node, path, str).items()
            return {key: self._json(value, f"{path}.{key}") for key, (_, value) in pairs}
        text = self._text(node, path)
        if isinstance(node, yaml.ScalarNode) and node.style:  # quoted, or a block
            return text
        if re.fullmatch(r"-?\d+\.\d+0", text):
            self._fail(node, path, f'write {float(text)} for the number, or "{text}" for the text')
        try:
            return None if node.tag == _NULL else msgspec.json.decode(text.lower(), type=_CONSTANT)
        except ValueError:
            return text

    def _pairs(
        self, node: yaml.Node, path: str, fold: Callable[[str], str]
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            self._fail(node, path, "expected `key: value` lines")
        merged, own = {}, {}
        for key_node, value in node.value:
            if key_node.tag == _MERGE:
                sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for source in reversed(sources):
                    merged.update(self._pairs(source, path, fold))
                continue
            key = fold(self._text(key_node, path))
            if not key_node.style and re.match(_ODD_SPACE, key_node.value):
                self._fail(key_node, path, "a key starts with a space that YAML does not count")
            if ":" in key and value.tag == _NULL and not value.value and not key_node.style:
                start = key_node.value.partition(":")[0]  # the rest may be a secret
                self._fail(key_node, path, f"a space must follow the colon in `{start}:`")
            if key in own:
                self._fail(key_node, path, f"the key {key!r} is given twice")
            own[key] = (key_node, value)
        return merged | own

    def _scalar(self, node: yaml.Node, kind: Any, path: str) -> Any:
        base, *marks = get_args(kind) if get_origin(kind) is Annotated else (kind,)
        text = self._text(node, path, _use_of(kind))
        if not text.strip() or (node.tag == _NULL and SECRET in marks):
            self._fail(node, path, "is empty")
        if PATH in marks or (MAYBE_PATH in marks and _is_path(self._folder, text)):
            return _under(self._folder, text)
        if MAYBE_URL in marks and "://" not in text:
            return _under(self._folder, text)
        if get_origin(base) is Literal:
            return self._choice(node, {str(choice): choice for choice in get_args(base)}, path)
        if base is bool:
            return self._choice(node, _BOOLEANS, path)
        try:
            value = base(text)
        except ValueError:
            self._fail(node, path, f"expected a {'whole ' * (base is int)}number, not {text!r}")
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            self._fail(node, path, str(error))

    def _choice(self, node: yaml.Node, choices: Mapping[str, Any], path: str) -> Any:
        text = self._text(node, path)
        for spelling, choice in choices.items():
            if spelling.lower() == text.strip().lower():
                return choice
        self._fail(node, path, f"expected {' or '.join(choices)}, not {text!r}")

    def _text(self, node: yaml.Node, path: str, use: Use = Use.DATA) -> str:
        if not isinstance(node, yaml.ScalarNode):
            hint = "; put an expression that starts with { or [ in quotes" * path.startswith(
                "flows"
            )
            self._fail(node, path, f"expected a single value{hint}")

        self._check_tag(node, path)
        try:
            text = expand(node.value, self._environ, use)
        except ValueError as error:
            self._fail(node, path, str(error))
        if _NOT_TEXT.search(text):
            self._fail(node, path, "holds a character that is not text")
        return text

    def _check_tag(self, node: yaml.Node, path: str) -> None:
        """The tag is not quoted, as it may be a password that starts with `!`."""
        if not _PLAIN_TAG.fullmatch(node.tag):
            advice = "write ${NAME} to read the environment, or put the text in quotes"
            self._fail(node, path, f"YAML tags, which start with !, are not read; {advice}")

    def _fail(self, node: yaml.Node, path: str, detail: str) -> NoReturn:
        where = f"{self._name}, line {node.start_mark.line + 1}"
        step = _STEP.match(path)
        if isinstance(step_id := step and self._seen.get(f"{step[0]}.id"), yaml.ScalarNode):
            where += f", step {step_id.value!r}"
        raise SettingsError(": ".join(filter(None, (where, path, detail)))) from None


def _without_none(kind: Any) -> Any:
    if get_origin(kind) in (Union, types.UnionType):
        return next(member for member in get_args(kind) if member is not type(None))
    return kind


def _use_of(kind: Any) -> Use:
    paths = ((each, Use.PATH) for each in (PATH, MAYBE_PATH, MAYBE_URL))
    uses = (GUARD, Use.GUARD), (SECRET, Use.SECRET), *paths
    return next((use for mark, use in uses if mark in get_args(kind)), Use.SETTING)


def _folded(key: str) -> str:
    return key.strip().lower()


def _may_be_blank(kind: Any, node: yaml.Node) -> bool:
    """A key with no value keeps its default, unless that could let someone in by mistake."""
    kind = _without_none(kind)
    if kind is Any:
        return not node.value  # `null` is a value
    if kind is Approval or get_origin(kind) is dict:
        return False
    return SECRET not in get_args(kind) and kind != tuple[str, ...]
