"""Hiding what a target's `redact` names: fields by their names, and their values by their text."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import asdict, replace

from agent_reach.protocol import codec
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings.targets import REDACTED

_SHORTEST_TEXT = 4
_MAX_TEXTS_PER_VALUE = 32
_MAX_TEXTS = 256


class Mask(Struct, frozen=True):
    names: tuple[str, ...] = ()  # in lower case
    texts: tuple[str, ...] = ()

    def apply(self, value: Any) -> Any:
        return without_texts(without_fields(value, self.names), self.texts)

    def widened(self, names: Iterable[str] = (), texts: Iterable[str] = ()) -> "Mask":
        all_texts = islice(dict.fromkeys(chain(self.texts, texts)), _MAX_TEXTS)
        return Mask(tuple(dict.fromkeys([*self.names, *names])), tuple(all_texts))

    def having_seen(self, value: Any) -> "Mask":
        """Also hides the value's redacted fields wherever they are copied to."""
        return self.widened(texts=texts_under(value, self.names))

    def narrowed_to(self, value: Any) -> "Mask":
        return Mask(self.names, tuple(found_in(value, self.texts)))


def names_at(target_id: str, settings: Settings) -> tuple[str, ...]:
    """A call to a misspelt target may hold the secrets of any."""
    target = settings.targets_by_id.get(target_id)
    if target is not None and not target.redact and not target.fallback:
        return ()
    related = settings.targets if target is None else settings.with_fallbacks(target)
    return tuple({name.casefold(): None for each in related for name in each.redact})


def texts_under(value: Any, names: Collection[str]) -> list[str]:
    """The first values of the named fields. Percent-encoded too, as an error may quote a URL."""
    found = islice(_values_under(value, names), _MAX_TEXTS_PER_VALUE) if names else ()
    return list({form: None for each in found for form in (each, quote(each, safe=""))})


def found_in(value: Any, texts: Collection[str]) -> list[str]:
    written = codec.to_json(value) if texts else b""
    return [text for text in texts if codec.to_json(text)[1:-1] in written]


def without_fields(value: Any, names: Collection[str]) -> Any:
    """Blank the named fields, at any depth and in any letter case."""
    if names and isinstance(value, dict):
        return {
            key: REDACTED if key.casefold() in names else without_fields(each, names)
            for key, each in value.items()
        }
    if names and isinstance(value, list):
        return [without_fields(each, names) for each in value]
    return value


def without_texts(
    value: Any, texts: Collection[str], in_keys: Collection[str] | None = None
) -> Any:
    """Blank the texts wherever they stand. With `in_keys`, only those are blanked in keys."""
    if not texts:
        return value
    longest_first = sorted(texts, key=len, reverse=True)  # one may be a part of another
    for_keys = [text for text in longest_first if in_keys is None or text in in_keys]

    def walk(value: Any, hidden: list[str] = longest_first) -> Any:
        if isinstance(value, dict):
            return {walk(key, for_keys): walk(each) for key, each in value.items()}
        if isinstance(value, list):
            return [walk(each) for each in value]
        if isinstance(value, Struct):
            return replace(value, **{name: walk(each) for name, each in asdict(value).items()})
        if isinstance(value, str):
            for text in hidden:
                value = value.replace(text, REDACTED)
        return REDACTED if type(value) is int and str(value) in texts else value

    return walk(value)


def _values_under(value: Any, names: Collection[str], is_under: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _values_under(each, names, is_under or key.casefold() in names)
    elif isinstance(value, list):
        for each in value:
            yield from _values_under(each, names, is_under)
    elif is_under and type(value) in (str, int) and len(str(value)) >= _SHORTEST_TEXT:
        yield str(value)
