"""JSON for a person's eyes. What somebody approves must look like what is sent."""

import json
import re

_NOT_ASCII = re.compile(r"[^\n -~]+")
# Unicode counts these as marks, letters or symbols, yet they draw nothing.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    r"\U000e0100-\U000e01ef]"
)


def escape_invisible(json_text: str) -> str:
    """The same JSON, with each character that hides or reorders text written as its escape."""
    return _NOT_ASCII.sub(lambda run: _escaped(run[0]), json_text)


def _escaped(run: str) -> str:
    if _is_visible(run):
        return run
    return "".join(each if _is_visible(each) else json.dumps(each)[1:-1] for each in run)


def _is_visible(text: str) -> bool:
    return text.isprintable() and not _BLANK.search(text)
