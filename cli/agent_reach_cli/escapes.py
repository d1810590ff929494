"""Other people's text, made harmless to a terminal and to whoever reads it."""

import re
import textwrap
from typing import Any

import msgspec

from agent_reach.protocol import codec
from agent_reach_hosting.invisible import escape_invisible

# Control codes, the marks that reorder a line, and halves of characters.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize(text: str) -> str:
    return _ACTIVE.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    """For a cell or a message, where a line break could pass for another row."""
    return re.sub(r"[\n\t]+", " ", sanitize(text))


def exact_json(value: Any, indent: int = 2) -> str:
    """JSON that loses nothing and hides nothing: what cannot be seen is written as its escape."""
    return escape_invisible(msgspec.json.format(codec.to_json(value), indent=indent).decode())


def compact_json(value: Any, width: int, lead: int = 0) -> str:
    """Exact JSON for people: an object or an array stays on one line if it fits after `lead`."""
    line = exact_json(value, indent=0)
    if lead + len(line) < width or not value or not isinstance(value, dict | list):
        return line
    if isinstance(value, dict):
        members = [(f"{exact_json(key)}: ", each) for key, each in value.items()]
    else:
        members = [("", each) for each in value]
    inside = ",\n".join(name + compact_json(each, width - 2, len(name)) for name, each in members)
    return f"{line[0]}\n{textwrap.indent(inside, '  ')}\n{line[-1]}"
