"""Headers that tell a target whom a call is for, such as `X-End-User: "{on_behalf_of}"`."""

import difflib
import re
import string
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote


class Facts(NamedTuple):
    on_behalf_of: str | None
    session_id: str | None
    identity_id: str | None
    task_id: str | None
    root_task_id: str | None


# Any other braces are text, as in a header that holds JSON.
_PLACEHOLDER = re.compile(rf"\{{({'|'.join(Facts._fields)})\}}")
_SAFE_ALONE = string.punctuation.replace("%", "")
_SAFE_IN_TEXT = "@:+|/"  # no quote or separator, with which a value could add a field


def is_template(value: str) -> bool:
    return _PLACEHOLDER.search(value) is not None


def without_placeholders(text: str) -> str:
    return _PLACEHOLDER.sub("-", text)


def meant_by(word: str) -> str | None:
    return next(iter(difflib.get_close_matches(word, Facts._fields, n=1, cutoff=0.7)), None)


def filled(templates: Mapping[str, str], facts: Facts) -> dict[str, str]:
    """A header is left out if a value is unknown. Values are percent-encoded where need be."""
    return {
        name: _PLACEHOLDER.sub(lambda it: _encoded(it, facts), template)
        for name, template in templates.items()
        if all(getattr(facts, each) for each in _PLACEHOLDER.findall(template))
    }


def _encoded(placeholder: re.Match[str], facts: Facts) -> str:
    safe = _SAFE_ALONE if placeholder[0] == placeholder.string else _SAFE_IN_TEXT
    return quote(getattr(facts, placeholder[1]), safe)
