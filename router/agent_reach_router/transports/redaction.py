"""Takes an external agent's credentials out of what it sends back, in a result or an error.

Credentials are guessed from names, so one may be `AUTH=required` or `DB_PASSWORD=password`. Such a
word is taken out of text, but is left in keys and schemas, whose meaning would change without it.
"""

import re
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from msgspec import Struct
from msgspec.structs import asdict, replace

T = TypeVar("T")

_WORD = re.compile(r"[a-z_]{1,16}")


class Redactor:
    def __init__(self, secrets: Sequence[str]) -> None:
        self._secrets = secrets
        self._tokens = [each for each in secrets if not _WORD.fullmatch(each)]

    def text(self, text: str) -> str:
        return _without(self._secrets, text.encode(errors="replace").decode())

    def data(self, value: T) -> T:
        return cast(T, self._walk(value, self._secrets)) if self._secrets else value

    def schemas(self, value: T) -> T:
        return cast(T, self._walk(value, self._tokens)) if self._tokens else value

    def _walk(self, value: Any, secrets: Sequence[str]) -> Any:
        match value:
            case str():
                return _without(secrets, value)
            case int() if str(value) in secrets:
                return _without(secrets, str(value))
            case list():
                return [self._walk(each, secrets) for each in value]
            case dict():
                return {_without(self._tokens, k): self._walk(v, secrets) for k, v in value.items()}
            case Struct():
                return replace(value, **self._walk(asdict(value), secrets))
        return value


def _without(secrets: Sequence[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, "[redacted]")
    return text
