"""JMESPath for a condition that guards something, and so must not be false by accident.

Plain JMESPath forgives. A missing name is null, `"900" > 100` is null, and `!`, `&&`, `||` and
filters take null for false, so whoever picks the parameters could pick the answer. Here any such
operand makes the whole condition undecidable, even in a branch that the answer does not depend on.
"""

import math
from collections.abc import Iterable
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions
from jmespath.visitor import TreeInterpreter

from agent_reach_hosting.settings import expressions

_Node = Any  # of the library's syntax tree

_LOGICAL = {"and_expression", "or_expression", "not_expression"}
_COLLECTIONS = {
    "projection",
    "filter_projection",
    "value_projection",
    "flatten",
    "multi_select_list",
    "multi_select_dict",
}
_MAY_GIVE_BOOLEANS = {"contains", "starts_with", "ends_with", "not_null"}
_EQUALITIES = {"eq", "ne"}


class Undecidable(Exception):
    """Says why, and quotes no value, since that may be redacted."""


def is_met(condition: str, scope: Any) -> bool:
    try:
        return _boolean(_Strict().visit(jmespath.compile(condition).parsed, scope))
    except (JMESPathError, TypeError, ValueError, ArithmeticError, RecursionError):
        raise Undecidable("a function cannot take what it is given") from None


def has_rival(name: str, names: Iterable[str]) -> bool:
    """Some servers would read `Amount`, or `amount[0]`, in place of `amount`."""
    folded = name.casefold()
    return any(each != name and f"{each.casefold()}[".startswith(f"{folded}[") for each in names)


def names_read(condition: str) -> list[str]:
    """Raises ValueError for a condition that could never be decided, or never change."""
    names = [path[0] for path in expressions.paths_read(condition)]
    tree = jmespath.compile(condition).parsed
    _check(tree, is_test=True)
    if not names and "@" not in condition:
        raise ValueError("reads no parameter, so it would say the same of every call")
    return names


def _check(node: _Node, *, is_test: bool) -> None:
    kind, children = node["type"], node["children"]
    if kind == "literal" and node["value"] is None:
        raise ValueError("cannot test for null, which always holds the call; see keys(@)")
    is_other_literal = kind == "literal" and not isinstance(node["value"], bool)
    is_other_function = kind == "function_expression" and node["value"] not in _MAY_GIVE_BOOLEANS
    if is_test and (kind in _COLLECTIONS or is_other_literal or is_other_function):
        raise ValueError("must give true or false; compare it, as in length(items) > `0`")
    for child in children if kind == "comparator" else ():
        is_ordered = child["type"] == "literal" and node["value"] not in _EQUALITIES
        is_quoted_number = child["type"] == "field" and child["value"].isdecimal()
        if is_quoted_number or (is_ordered and _type_of(child["value"]) is not float):
            raise ValueError("only numbers have an order, and they go in backticks: amount > `100`")
    for index, child in enumerate(children if kind != "slice" else ()):
        _check(child, is_test=kind in _LOGICAL or (kind, index) == ("filter_projection", 2))


class _Strict(TreeInterpreter):
    def visit(self, node: _Node, *args: Any, **kwargs: Any) -> Any:
        value = super().visit(node, *args, **kwargs)
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            is_named = node["type"] == "field"
            raise Undecidable(f"{node['value'] if is_named else 'a value'} is missing or unfit")
        return value

    def visit_field(self, node: _Node, value: Any) -> Any:
        name = node["value"]
        if not isinstance(value, dict):
            return None
        if has_rival(name, value):
            raise Undecidable(f"{name} is given in another spelling")
        return value.get(name)

    def visit_comparator(self, node: _Node, value: Any) -> Any:
        left, right = (self.visit(each, value) for each in node["children"])
        kinds = {_type_of(left), _type_of(right)}
        if len(kinds) > 1 or (node["value"] not in _EQUALITIES and kinds != {float}):
            raise Undecidable("a value has the wrong type for its comparison")
        return self.COMPARATOR_FUNC[node["value"]](left, right)

    def visit_and_expression(self, node: _Node, value: Any) -> bool:
        return all(self._operands(node, value))

    def visit_or_expression(self, node: _Node, value: Any) -> bool:
        return any(self._operands(node, value))

    def visit_not_expression(self, node: _Node, value: Any) -> bool:
        return not any(self._operands(node, value))

    def visit_filter_projection(self, node: _Node, value: Any) -> Any:
        source, result, test = node["children"]
        if not isinstance(items := self.visit(source, value), list):
            return None
        return [self.visit(result, each) for each in items if _boolean(self.visit(test, each))]

    def visit_function_expression(self, node: _Node, value: Any) -> Any:
        arguments = [self.visit(each, value) for each in node["children"]]
        match node["value"], arguments:
            case "contains", [list(items), item] if {*map(_type_of, items)} - {_type_of(item)}:
                raise Undecidable("a value has the wrong type for contains()")
            case "contains", [list(names), str(name)] if node["children"][0].get("value") == "keys":
                if has_rival(name, names):
                    raise Undecidable("a name is given in another spelling")
        return Functions().call_function(node["value"], arguments)

    def _operands(self, node: _Node, value: Any) -> list[bool]:
        return [_boolean(self.visit(each, value)) for each in node["children"]]


def _boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise Undecidable("a value is neither true nor false")
    return value


def _type_of(value: Any) -> type:
    return float if type(value) is int else type(value)
