"""What a docstring says about each parameter, in Google's, NumPy's or Sphinx's style."""

import re
from collections.abc import Iterator
from itertools import takewhile

_TITLE = r"(?:(?:Keyword|Other) )?(?:Args|Arguments|Parameters|Params)"
_GOOGLE_HEADING = re.compile(rf"{_TITLE}:", re.IGNORECASE)
_NUMPY_HEADING = re.compile(_TITLE, re.IGNORECASE)
_UNDERLINE = re.compile(r"-{3,}")
_GOOGLE_ENTRY = re.compile(r"(?P<names>[\\*]*\w+)\s*(?:\(.*?\))?\s*:(?P<text>.*)")
_NUMPY_ENTRY = re.compile(r"(?P<names>[\\*]*\w+(?:\s*,\s*[\\*]*\w+)*)\s*(?::.*)?(?P<text>)")
_SPHINX_ENTRY = re.compile(
    r":(?:param|parameter|arg|argument|key|keyword) (?:[^:]* )?(?P<names>[\\*]*\w+):(?P<text>.*)"
)


def parameter_descriptions(docstring: str) -> dict[str, str]:
    """By name. `docstring` is as `inspect.getdoc` gives it."""
    lines = [line for line in docstring.splitlines() if line.strip()]
    descriptions: dict[str, str] = {}
    for index, entry in _entries(lines):
        depth = _indent(lines[index])
        more = takewhile(lambda line: _indent(line) > depth, lines[index + 1 :])  # noqa: B023
        if text := " ".join(" ".join([entry["text"], *more]).split()):
            descriptions |= dict.fromkeys(re.findall(r"\w+", entry["names"]), text)
    return descriptions


def _entries(lines: list[str]) -> Iterator[tuple[int, re.Match[str]]]:
    """The first line of each parameter's entry."""
    style, depth = _SPHINX_ENTRY, None  # `depth` is the indent of a section's entries
    for index, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=False)):
        text = line.strip()
        if _UNDERLINE.fullmatch(following.strip()):
            style = _NUMPY_ENTRY if _NUMPY_HEADING.fullmatch(text) else _SPHINX_ENTRY
            depth = _indent(line) if style is _NUMPY_ENTRY else None
        elif _GOOGLE_HEADING.fullmatch(text):
            style, depth = _GOOGLE_ENTRY, _indent(following)
        elif depth is not None and _indent(line) < depth:
            style, depth = _SPHINX_ENTRY, None
        elif depth in (None, _indent(line)) and (entry := style.fullmatch(text)):
            yield index, entry


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
