"""The credentials that settings send to others: checking them, and knowing them again."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus, unquote, unquote_plus

from agent_reach_hosting.settings.sections import BadValue

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_CREDENTIAL_NAME = re.compile("auth|key|token|secret|password|signature|cookie", re.IGNORECASE)
# Text shorter than this turns up in honest data, so it is not redacted from replies.
_SHORTEST_SECRET = 8
# What the names in a path are made of: `tickets`, `sendMessage`, `v1beta1`, `4o`, an id or a year.
_WORD = re.compile(
    r"(?=.{,24}$)[A-Z]?[a-z]+([A-Z][a-z]{2,})*([A-Z]{2,4}|\d{,2})|v\d+[a-z]+\d*|[A-Z]{,8}|\d{,20}|.{,3}"
)
_LONG_FOR_A_NAME = 16


def check_header(name: str, value: str, has_secret: bool) -> None:
    key = f"headers.{name}"
    if not _HEADER_NAME.fullmatch(name):
        raise BadValue(key, "is not a header's name")
    if has_secret and name.lower() == "authorization":
        raise BadValue(key, "is set by `secret` or `oauth2` already; give one or the other")
    for letter in value:
        if not letter.isprintable():
            raise BadValue(key, f"holds the unprintable character U+{ord(letter):04X}")


def in_pairs(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Among headers, variables or options."""
    for name, value in pairs:
        if name.lower() == "cookie":
            yield from (each.partition("=")[2].strip(' "') for each in value.split(";"))
        if _CREDENTIAL_NAME.search(name):
            yield value.rpartition(" ")[2]


def in_query(query: str, names: re.Pattern[str] = _CREDENTIAL_NAME) -> Iterator[str]:
    """As they are written, and as a server may read them."""
    for name, _, value in (each.partition("=") for each in query.split("&")):
        if names.search(name):
            yield from (value, unquote(value), unquote_plus(value))


def in_path(path: str, *, is_only_credential: bool = False) -> Iterator[str]:
    """The segments that are not made of words. Words stay, because replies use them too.

    Where the URL is all the proof that a system asks for, as with a chat webhook, the whole path
    and its long segments count however they read.
    """
    segments = path.strip("/").split("/")
    if is_only_credential and segments[1:]:
        yield path.strip("/")
    for segment in segments:
        is_words = all(map(_WORD.fullmatch, re.split("[-_.:]", unquote(segment))))
        if not is_words or (is_only_credential and len(segment) >= _LONG_FOR_A_NAME):
            yield from (segment, unquote(segment), unquote(segment).rpartition(":")[2])


def to_redact(found: Iterable[str]) -> list[str]:
    """The longest first. A link to the next page, or an error page, may quote a URL."""
    long = [each for each in found if len(each) >= _SHORTEST_SECRET]
    forms = {*long, *(quote(each, safe="") for each in long), *map(quote_plus, long)}
    return sorted(forms, key=len, reverse=True)
