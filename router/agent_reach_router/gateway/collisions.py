"""Parameters that a target could read as other ones.

A query or a form is flat, so `refund[amount]` and the `amount` in `refund` are one name there, and
the server picks between them. A schema, a condition and an approver would have judged only one.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from agent_reach_hosting.settings.layouts import Parameter


def first_in(
    given: Sequence[tuple[Parameter, Any]], described: Collection[str]
) -> tuple[str, str] | None:
    """A parameter's key, and what is wrong. `described` has the names that the action knows."""
    taken = {each.casefold() for each in (*described, *(it.name for it, _ in given))}
    nested = {it.name.casefold() for it, value in given if isinstance(value, dict | list)}
    keys: dict[tuple[str, str], str] = {}
    for it, value in given:
        if (other := keys.setdefault((it.place, it.name), it.key)) != it.key:
            return it.key, f"could be read as {other}"
        if "[" in it.name and it.name not in described and _stem(it.name) in nested:
            return it.key, "could be read as a part of another parameter"
        if it.style.name == "deepObject":
            if any("[" in name or "]" in name for name in _names_in(value)):
                return it.key, "has a name with a bracket, which could be read as another"
        elif it.style.explode and isinstance(value, dict):
            spread = {each for name in value for each in (name.casefold(), _stem(name))}
            if spread & (taken - {it.name.casefold()}):
                return it.key, "has a name that could be read as another parameter"
            taken |= spread
    return None


def _stem(name: str) -> str:
    return name.partition("[")[0].casefold()


def _names_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = [*value.values()]
    for each in value if isinstance(value, list) else ():
        yield from _names_in(each)
