"""JMESPath, as flows use it. A misspelt name evaluates to null, so names are checked at load."""

import re
from collections.abc import Iterator
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions

from agent_reach.protocol import codec
from agent_reach_hosting.schemas import shorten

_Node = Any  # of the library's syntax tree: {"type": …, "children": […], "value": …}

# In these, only the first child sees the value that the node sees.
_NARROWING = {
    "subexpression",
    "index_expression",
    "pipe",
    "projection",
    "filter_projection",
    "value_projection",
}
_LITERALS_HINT = "numbers, true, false and null go in backticks, and text in single quotes"
_NAMES_HINT = 'a name with a hyphen or in another script goes in double quotes: steps."pay-back"'
_IN_AN_ODD_NAME = re.compile(r"(?<=\w)-\w|(?![\x00-\x7f])\w")
_PLACEHOLDER = re.compile(r"\{((?:'[^']*'|[^{}'])+)\}")


def evaluate(expression: str, scope: dict[str, Any]) -> Any:
    """Raises ValueError, as when a function is given a value of the wrong type."""
    try:
        return jmespath.search(expression, scope)
    except (JMESPathError, TypeError, ArithmeticError) as error:
        raise ValueError(shorten(f"{expression}: {error}")) from None


def in_template(template: str) -> list[str]:
    """The expressions in a text's braces. Raises ValueError if a brace is left over."""
    if re.search("[{}]", _PLACEHOLDER.sub("", template)):
        raise ValueError("one pair of braces goes round an expression; for a brace, write {'{'}")
    return _PLACEHOLDER.findall(template)


def fill(template: str, scope: dict[str, Any]) -> str:
    """Null raises ValueError, or a run would wait a month for the signal `paid-null`."""

    def text_of(placeholder: re.Match[str]) -> str:
        if (value := evaluate(placeholder[1], scope)) is None:
            raise ValueError(shorten(f"{placeholder[0]} is null"))
        return value if isinstance(value, str) else codec.to_json(value).decode()

    return _PLACEHOLDER.sub(text_of, template)


def is_true(value: Any) -> bool:
    """Unlike in Python, 0 is true."""
    return bool(value) or type(value) in (int, float)


def paths_read(expression: str) -> list[list[str]]:
    """The dotted names that it reads from its scope. Raises ValueError if it could never run."""
    try:
        tree = jmespath.compile(expression).parsed
    except JMESPathError as error:
        at = getattr(error, "lex_position", getattr(error, "lexer_position", 0))
        is_name = _IN_AN_ODD_NAME.match(expression, at)
        hint = _NAMES_HINT if is_name else _LITERALS_HINT
        raise ValueError(f"not valid JMESPath at character {at + 1}; {hint}") from None
    _check(tree, None)
    return list(_paths(tree))


def unknown_name(name: str, known: list[str]) -> str:
    return f"there is no {name!r} here, only {', '.join(known)}; {_LITERALS_HINT}"


def _paths(node: _Node) -> Iterator[list[str]]:
    kind, children = node["type"], node["children"]
    if kind == "field":
        yield [node["value"]]
    elif kind == "subexpression" and [each["type"] for each in children[:2]] == ["field"] * 2:
        yield [each["value"] for each in children[:2]]
    elif kind == "subexpression" and children[0]["type"] == "field":
        below = [[children[0]["value"], path[0]] for path in _paths(children[1])]
        yield from below or [[children[0]["value"]]]
    elif kind not in ("expref", "slice"):
        for child in children[:1] if kind in _NARROWING else children:
            yield from _paths(child)


def _check(node: _Node, within: str | None) -> None:
    """What the parser lets by, but would fail or mislead when it runs."""
    kind = node["type"]
    if kind == "expref" and within != "function_expression":
        raise ValueError("& is only for a function's argument, as in sort_by(input, &name)")
    if kind == "field" and within == "comparator" and node["value"] in ("true", "false"):
        raise ValueError(f"there is no {node['value']!r} here; {_LITERALS_HINT}")
    if kind == "function_expression":
        name, count = node["value"], len(node["children"])
        spec = Functions.FUNCTION_TABLE.get(name)
        if spec is None:
            raise ValueError(f"JMESPath has no function {name}()")
        wanted = spec["signature"]
        if count < len(wanted) or (count > len(wanted) and not wanted[-1].get("variadic")):
            raise ValueError(f"{name}() takes {len(wanted)} arguments, not {count}")
    if kind != "slice":
        for child in node["children"]:
            _check(child, kind)
