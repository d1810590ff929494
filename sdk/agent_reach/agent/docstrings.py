"""What a Google, NumPy or Sphinx docstring says of a function and of each parameter."""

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
_SECTION = rf"(?:{_TITLE}|Returns?|Yields?|Raises?)"
_GOOGLE_SECTION = re.compile(
    rf"{_SECTION}:|(?-i:(?:Args|Returns?|Yields|Raises): .*)", re.IGNORECASE
)
_NUMPY_SECTION = re.compile(_SECTION, re.IGNORECASE)
_SPHINX_FIELD = re.compile(
    r":(?:param|parameter|arg|argument|key|keyword|type|returns?|rtype|yields?|raises?)\b[^:]*:.*"
)


def summary(docstring: str) -> str:
    """All but the sections on parameters, results and exceptions, which would blur an intent."""
    lines, kept, index = docstring.splitlines(), [], 0
    while index < len(lines):
        if length := _section_length(lines[index:]):
            index += length
        else:
            kept.append(lines[index])
            index += 1
    is_one_line = len(lines) == 1 and not _SPHINX_FIELD.fullmatch(docstring)  # "Returns: refunds"
    return docstring if is_one_line else "\n".join(kept).strip()


def _section_length(lines: list[str]) -> int:
    """How many lines the section has that starts here, if `summary` leaves it out."""
    heading, *rest = lines
    text, depth = heading.strip(), _indent(heading)
    underlines = (at for at, line in enumerate(rest) if _UNDERLINE.fullmatch(line.strip()))
    if _NUMPY_SECTION.fullmatch(text) and next(underlines, None) == 0:
        return next(underlines, len(lines))
    if not (_GOOGLE_SECTION.fullmatch(text) or _SPHINX_FIELD.fullmatch(text)):
        return 0
    body = list(takewhile(lambda line: not line.strip() or _indent(line) > depth, rest))
    if not body and text.endswith(":") and not text.startswith(":"):  # its entries are not indented
        body = list(takewhile(str.strip, rest))
    return 1 + len(body)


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
