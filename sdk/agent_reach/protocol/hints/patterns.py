"""Which patterns a schema can state.

Routers read a pattern as JSON Schema does: it has no flags, and `\\w`, `\\d` and `\\s` are narrower
than in Python and pydantic. One that they would read in another way is left to the agent.
"""

import re

_ESCAPE = r"\\(?:[^\w<>]|[_nrtfv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[pP]\{\w+\})"
_CLASS = rf"\[\^?+(?:{_ESCAPE}|(?!&&|--|~~)[^\[\]\\])+\]"
_GROUP = r"\((?:\?(?::|<?[=!])|(?!\?))"
_COMMON_TOKEN = re.compile(rf"{_ESCAPE}|{_CLASS}|{_GROUP}|\{{\d+(?:,\d*)?\}}|[^\\\[\]({{}}]")
_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}


def text_of(pattern: str | re.Pattern[str]) -> str:
    """With its flags."""
    if isinstance(pattern, str):
        return pattern
    flags = "".join(letter for letter, flag in _FLAGS.items() if pattern.flags & flag)
    return f"(?{flags}){pattern.pattern}" if flags else pattern.pattern


def portable(pattern: str) -> str | None:
    """The same pattern in JSON Schema's dialect, if it has only what the dialects share."""
    tokens = _COMMON_TOKEN.findall(pattern)
    if "".join(tokens) != pattern:
        return None
    return "".join(r"[^\n]" if each == "." else each for each in tokens)  # theirs refuses \r too
