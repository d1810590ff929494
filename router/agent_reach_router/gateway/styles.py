"""Values as the text of a path, a query, a header or a form, in OpenAPI's styles."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from agent_reach.protocol import codec
from agent_reach_hosting.settings.layouts import Style

# Without a style: a list repeats its name, and an object is JSON.
PLAIN = Style("plain")
BRACKETS = Style("deepObject")

_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}

Pair = tuple[str, str]  # a name, and its value percent-encoded


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else codec.to_json(value).decode()


def escaped(value: Any) -> str:
    return quote(text_of(value), safe="")


def pairs(name: str, value: Any, style: Style) -> Iterator[Pair]:
    """For a query or a form. A null is left out."""
    is_list, is_object = isinstance(value, list), isinstance(value, dict)
    if value is None:
        return
    if style.name == "json":
        yield name, escaped(codec.to_json(value).decode())
    elif style.name == "deepObject" and (is_list or is_object):
        for key, each in enumerate(value) if is_list else value.items():
            yield from pairs(f"{name}[{key}]", each, style)
    elif is_list and (style.explode or style is PLAIN):
        yield from ((name, escaped(each)) for each in value if each is not None)
    elif is_object and style.explode:
        yield from ((key, escaped(each)) for key, each in value.items() if each is not None)
    elif (is_list or is_object) and style is not PLAIN:
        if value:
            flat = [each for pair in value.items() for each in pair] if is_object else value
            yield name, _DELIMITERS.get(style.name, ",").join(map(escaped, flat))
    else:
        yield name, escaped(value)


def joined(found: list[Pair]) -> str:
    return "&".join(f"{quote(name, safe='')}={text}" for name, text in found)


def in_path(name: str, value: Any, style: Style) -> str:
    if style.name == "json":
        return escaped(codec.to_json(value).decode())
    parts = _parts(value, style.explode, escaped)
    if style.name == "label":
        return "." + ("." if style.explode else ",").join(parts)
    if style.name != "matrix":
        return ",".join(parts)
    if style.explode and isinstance(value, dict):
        return "".join(f";{each}" for each in parts)
    return "".join(
        f";{escaped(name)}={it}" for it in (parts if style.explode else [",".join(parts)])
    )


def in_header(value: Any, style: Style) -> str:
    if style.name == "json":
        return codec.to_json(value).decode()
    return ",".join(_parts(value, style.explode, text_of))


def _parts(value: Any, explode: bool, text: Callable[[Any], str]) -> list[str]:
    if not isinstance(value, dict):
        return [text(each) for each in (value if isinstance(value, list) else [value])]
    return [f"{text(key)}{'=' if explode else ','}{text(each)}" for key, each in value.items()]
