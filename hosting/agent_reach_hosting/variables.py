"""`${VAR}` in server.yaml, with the operators of Compose files.

Compose also expands a bare `$VAR` and halves every `$$`. Here that would change passwords and JSON
Schema's `$ref`, so such text stays as typed, and is refused where it was clearly meant as a
variable. No message quotes a value, which may be a secret.
"""

import re
from collections.abc import Mapping

_OPENING = re.compile(r"\$(\$?)\{")
_NAME_AND_OPERATOR = re.compile(r"([\w.]*)(:?[-?+]|(?=\}))")
_BRACE = re.compile(r"[{}]")
_BARE = re.compile(r"(?<![\w$])\$(\$?)([A-Za-z_]\w*)(?=$|[\s/:@])")
# How other tools spell a variable.
_FOREIGN = re.compile(
    r"%([A-Z_]\w*)%|\$\((\w+)\)|\$?env:(\w+)|os\.environ/(\w+)|\{\{?\s*([\w.]+)\s*\}\}?|<([\w-]+)>"
)


def expand(text: str, environ: Mapping[str, str], *, is_secret: bool = False) -> str:
    """Raises ValueError."""
    pieces, at = [], 0
    while opening := _OPENING.search(text, at):
        pieces.append(text[at : opening.start()])
        if opening[1]:
            pieces.append("${")
            at = opening.end()
        else:
            end = _closing_brace(text, opening.end())
            pieces.append(_value(text[opening.end() : end + 1], environ, is_secret))
            at = end + 1
    return "".join([*pieces, text[at:]])


def without_lookalikes(text: str, *, is_secret: bool, is_path: bool) -> str:
    """Raises ValueError for what only looks like a variable, and would be used as it is."""
    if is_secret and (foreign := _FOREIGN.fullmatch(text.removeprefix("Bearer "))):
        raise ValueError(f"is a placeholder; to read the environment, write {_spelt(foreign)}")

    def unescape(bare: re.Match[str]) -> str:
        is_whole, is_capitals = bare[0] == text, bare[2].isupper()
        if not ((is_whole or is_capitals) if is_secret or is_path else is_whole and is_capitals):
            return bare[0]
        if not bare[1]:
            raise ValueError(f"write {_spelt(bare)} to read the environment, or $$ for a plain $")
        return bare[0][1:]

    return _BARE.sub(unescape, text)


def _spelt(found: re.Match[str]) -> str:
    """A name in small letters could be a password that happens to look like one."""
    name = found[found.lastindex or 0]
    return f"${{{name if name.isupper() else 'NAME'}}}"


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise ValueError("has a `${` with no `}`; write `$${` to mean it as it is")


def _value(inside: str, environ: Mapping[str, str], is_secret: bool) -> str:
    """`inside` ends with the closing brace."""
    if inside[:-1] in environ:  # also a name that has a hyphen
        name, operator, operand = inside[:-1], "", ""
    elif (head := _NAME_AND_OPERATOR.match(inside)) and head[1]:
        name, operator, operand = head[1], head[2], inside[head.end() : -1]
    else:
        raise ValueError("expected ${NAME}, or one of :- - :? ? :+ + after the name")
    if is_secret and operator == "-" and re.fullmatch(r"[\w-]+", operand):
        raise ValueError("names a variable that is not set; for a default, write :- after the name")
    value = environ.get(name, "").strip()
    is_given = bool(value) if operator.startswith(":") else name in environ
    match operator.removeprefix(":"), is_given:
        case ("-", False) | ("+", True):
            return expand(operand, environ, is_secret=is_secret)
        case ("+", False):
            return ""
        case (_, False):
            why = f": {operand}" if operand else ""
            fault = "empty" if name in environ else "not set"
            raise ValueError(f"the environment variable {name} is {fault}{why}")
    if is_secret and not value and not operator:
        raise ValueError(
            f"the environment variable {name} is empty; if it may be, write ${{{name}:-}}"
        )
    return value
