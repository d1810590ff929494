"""Headers that tell a target whom a call is for, such as `X-End-User: "{on_behalf_of}"`."""

import difflib
import re
import string
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote

from agent_reach_hosting.settings.sections import BadValue


class Facts(NamedTuple):
    on_behalf_of: str | None
    session_id: str | None
    identity_id: str | None
    task_id: str | None
    root_task_id: str | None


# Any other braces are text, as in a header that holds JSON.
_PLACEHOLDER = re.compile(rf"\{{({'|'.join(Facts._fields)})\}}")
_SAFE = string.punctuation.replace("%", "")


def is_template(value: str) -> bool:
    return _PLACEHOLDER.search(value) is not None


def check(name: str, value: str) -> None:
    for word in re.findall(r"\{(\w+)\}", _PLACEHOLDER.sub("", value)):
        for meant in difflib.get_close_matches(word.lower(), Facts._fields, n=1):
            raise BadValue(f"headers.{name}", f"has a placeholder that is not {{{meant}}}")


def filled(templates: Mapping[str, str], facts: Facts) -> dict[str, str]:
    """A header is left out if a value is unknown. Values are percent-encoded where need be."""
    return {
        name: _PLACEHOLDER.sub(lambda it: quote(getattr(facts, it[1]), _SAFE), template)
        for name, template in templates.items()
        if all(getattr(facts, each) for each in _PLACEHOLDER.findall(template))
    }
