"""What the sections of server.yaml are made of."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct
from yarl import URL

Positive = Annotated[int, Meta(ge=1, le=2**53)]
# Marks text that must not be left empty, and that no message may quote.
SECRET = Meta(extra={"secret": True})
Secret = Annotated[str, SECRET]
# Marks a secret with which someone proves who they are, so that no part of it may be missing.
GUARD = Meta(extra={"guard": True})
Guard = Annotated[str, SECRET, GUARD]
# Marks a path, which is read relative to server.yaml.
PATH = Meta(extra={"path": True})
FilePath = Annotated[str, PATH]
# Marks a name, which is such a path if it looks like one or a folder has it.
MAYBE_PATH = Meta(extra={"path": "maybe"})
# Marks what is such a path unless it is a URL.
MAYBE_URL = Meta(extra={"path": "or_url"})


class Section(Struct, frozen=True, kw_only=True):
    pass


class OmittedList(tuple[str, ...]):
    """An empty list that the file does not mention, where that differs from writing `[]`."""


class BadValue(ValueError):
    """A section's complaint about one of its keys."""

    def __init__(self, key: str, detail: str) -> None:
        super().__init__(detail)
        self.key = key


def check_urls(key: str, *urls: str) -> None:
    for text in urls:
        try:
            url = URL(text)
            is_good = url.scheme in ("http", "https") and bool(url.host)
        except ValueError:
            is_good = False
        if not is_good:
            raise BadValue(key, "expected a URL that starts with http:// or https://")


def check_tokens(key: str, *tokens: str) -> None:
    if not all("!" <= letter <= "~" for token in tokens for letter in token):
        raise BadValue(key, "a token goes in an HTTP header, so it must be ASCII without spaces")


def check_not_absent(key: str, *secrets: str) -> None:
    """A script that finds no value often prints a word for that."""
    if any(each.lower() in ("null", "none", "nil", "undefined") for each in secrets):
        raise BadValue(key, "is a word for a missing value, which anyone could guess")


def check_unique(section: str, key: str, values: Iterable[str]) -> None:
    first: dict[str, int] = {}
    for index, value in enumerate(values):
        if first.setdefault(value, index) != index:
            twin = f"{section}[{first[value]}]"
            raise BadValue(f"{section}[{index}]", f"has the same {key} as {twin}")
