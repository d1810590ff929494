"""`${VAR}` in server.yaml, with the operators of Compose files.

Compose also expands a bare `$VAR` and halves every `$$`, where earlier releases kept both as typed.
Either reading would silently give somebody the wrong password, so such text is refused, and `${$}`
is a dollar beyond doubt. Those releases had no operators, so what follows one is as in Compose.
No message quotes a value, which may be a secret.
"""

import re
from collections.abc import Mapping
from enum import IntEnum

from agent_reach_hosting import header_templates

_OPENING = re.compile(r"\$(\$?)\{")
_IN_OPERAND = re.compile(r"\$(?:(\$)|\{|([A-Za-z_]\w*))")
_NAME_AND_OPERATOR = re.compile(r"([\w.]*)(:?[-?+]|(?=\}))")
_BRACE = re.compile(r"[{}]")
_BARE = re.compile(r"\$([A-Za-z_]\w*)")
_CAPITALS = re.compile(r"[A-Z_][A-Z0-9_]{2,}")
_BEFORE_A_URLS_PATH = re.compile(r"\w+://[^/]*")
# How other tools spell a variable, a command's output, or a gap to fill in.
_FOREIGN = re.compile(
    r"""^%(\w+)%$ | ^\$?env:(\w+)$ | ^[{<]([\w.-]+)[}>]$ | ^`.+`$ | \$\((\w+)\) | \$\(.+\)
    | (?<![A-Za-z0-9]) (?: %([A-Z_][A-Z0-9_]{2,})% | \$env:(\w+) | os\.environ/(\w+)
        | \{\{?\s*([A-Za-z_.][\w.]{2,})\s*\}\}? | \{\{.+\}\} | <[A-Za-z][\w .-]{2,}>
    ) (?![A-Za-z0-9])""",
    re.VERBOSE,
)
# What a variable holds if the tool that set it did not fill it in, or kept an empty pair of quotes.
_UNFILLED = re.compile(r"""\$\{\w+\}|\$\(\w+\)|\$[A-Z_]{3,}|%[A-Z_]{3,}%|<[\w .-]+>|""|''""")
_PLAIN_DOLLAR = "${$} for a plain $"


class Use(IntEnum):
    """What the text is for. Each is read more warily than the one before."""

    DATA = 0  # a key, a payload or a schema, in which `$ref` is at home
    SETTING = 1
    PATH = 2
    SECRET = 3
    GUARD = 4  # a secret with which someone proves who they are


def expand(text: str, environ: Mapping[str, str], use: Use) -> str:
    """Raises ValueError."""
    if use is Use.GUARD and text in environ and _CAPITALS.fullmatch(text):
        raise ValueError(f"is the name of a variable; to read it, write {_spelt(text)}")
    return _expand(text, environ, use, _OPENING)


def may_be_empty(text: str) -> bool:
    """Whether it says so, as `${VAR:-}` does."""
    return re.match(r"\$\{[\w.]+:?[-+]", text) is not None


def _expand(text: str, environ: Mapping[str, str], use: Use, openings: re.Pattern[str]) -> str:
    done, at = "", 0
    while opening := openings.search(text, at):
        done += _literal(text[at : opening.start()], done, environ, use)
        at = opening.end()
        if opening[1]:
            done += opening[0][1:]
        elif opening[0] == "${":
            at = _closing_brace(text, at) + 1
            done += _value(text[opening.end() : at], environ, use)
        elif opening[2] in environ:
            done += _value(opening[2] + "}", environ, use)
        else:
            raise ValueError(f"{_spelt(opening[2])}, written with no braces, is not set")
    return done + _literal(text[at:], done, environ, use)


def _literal(text: str, before: str, environ: Mapping[str, str], use: Use) -> str:
    """Text between variables, unless it could have been meant as something else."""
    if use is Use.DATA:
        return text
    plain = header_templates.without_placeholders(text) if use is Use.SECRET else text
    if use >= Use.SECRET and (foreign := _FOREIGN.search(plain.removeprefix("Bearer "))):
        name = foreign[foreign.lastindex or 0]
        if use is Use.SECRET and (meant := header_templates.meant_by(name)):
            raise ValueError(f"holds a placeholder that is not {{{meant}}}")
        raise ValueError(f"holds a placeholder; to read the environment, write {_spelt(name)}")
    if "$$" in text:
        raise ValueError(f"$$ could mean one dollar, as in Compose, or two; write {_PLAIN_DOLLAR}")
    for bare in _BARE.finditer(text):
        if (
            use >= Use.PATH
            or bare[1] in environ
            or _CAPITALS.fullmatch(bare[1])
            or _BEFORE_A_URLS_PATH.fullmatch(before + text[: bare.start()])
        ):
            advice = f"write {_spelt(bare[1])} to read the environment, or {_PLAIN_DOLLAR}"
            raise ValueError(f"a $ with no braces could be a variable or text; {advice}")
    return text


def _spelt(name: str) -> str:
    """Any other name could be a piece of a password."""
    return f"${{{name if re.fullmatch('[A-Z_]{3,}', name) else 'NAME'}}}"


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise ValueError("has a `${` with no `}`; write `$${` to mean it as it is")


def _value(inside: str, environ: Mapping[str, str], use: Use) -> str:
    """`inside` ends with the closing brace."""
    if inside == "$}":
        return "$"
    name, operator, operand = _parts(inside, environ, use)
    value = environ.get(name, "").strip()
    is_given = bool(value) if operator.startswith(":") else name in environ
    fault = f"the environment variable {name} is {'empty' if name in environ else 'not set'}"
    match operator.removeprefix(":"), is_given:
        case ("-", False) | ("+", True):
            value = _expand(operand, environ, use, _IN_OPERAND)
        case ("+", False):
            value = ""
        case (_, False):
            raise ValueError(f"{fault}: {operand}" if operand else fault)
        case _ if use >= Use.SECRET and _UNFILLED.fullmatch(value):
            raise ValueError(f"the environment variable {name} holds a placeholder, not a value")
    if not value and use is Use.GUARD:
        raise ValueError(f"{fault}, so what it stands for is empty")
    if not value and use is Use.SECRET and not operator:
        raise ValueError(f"{fault}; if it may be, write ${{{name}:-}}")
    return value


def _parts(inside: str, environ: Mapping[str, str], use: Use) -> tuple[str, str, str]:
    """The name, the operator and what follows it."""
    if inside[:-1] in environ:  # also a name that has a hyphen
        return inside[:-1], "", ""
    if not ((head := _NAME_AND_OPERATOR.match(inside)) and head[1]):
        raise ValueError("expected ${NAME}, or one of :- - :? ? :+ + after the name")
    name, operator, operand = head[1], head[2], inside[head.end() : -1]
    if use < Use.SECRET or operator.endswith("?"):
        return name, operator, operand
    could_be_one_name = use is Use.GUARD or name.isupper() == operand.isupper()
    if operator == "-" and could_be_one_name and re.fullmatch(r"[\w-]+", operand):
        raise ValueError("a name with a hyphen is not set; for a default, write :- after the name")
    if re.fullmatch(r"""(["']).*\1""", operand):
        raise ValueError("quotes inside ${ } would be a part of the secret; leave them out")
    return name, operator, operand
