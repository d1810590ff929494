"""A client's token. It is looked up for each request, so it can be renewed without a restart."""

import inspect
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from agent_reach.net.threads import in_thread
from agent_reach.protocol.errors import InvalidRequest, Unavailable

Token = str | Callable[[], str] | Callable[[], Awaitable[str]]

FILE_VARIABLE = "AGENT_REACH_TOKEN_FILE"


class TokenSource:
    def __init__(self, token: Token | None) -> None:
        """Given none, it takes the file that the environment names, or else the token there."""
        self._function = token if callable(token) else None
        self._file, self._last = None, token.strip() if isinstance(token, str) else ""
        if token is None and (name := os.environ.get(FILE_VARIABLE)):
            self._file = Path(name).absolute()
            self._last = _first_in(self._file)
        elif token is None:
            self._last = os.environ.get("AGENT_REACH_TOKEN", "").strip()

    @property
    def is_renewable(self) -> bool:
        return bool(self._function or self._file)

    async def get(self) -> str:
        """Empty if there is none to send."""
        if self._function is not None:
            return await _given_by(self._function)
        if self._file is not None:
            try:
                self._last = _read(self._file)
            except (OSError, ValueError):  # it is being replaced
                return self._last
        return self._last


def _first_in(file: Path) -> str:
    try:
        return _read(file)
    except (OSError, ValueError) as error:
        fault = error.strerror if isinstance(error, OSError) else error
        raise InvalidRequest("invalid_token", f"{FILE_VARIABLE} ({file}): {fault}") from None


def _read(file: Path) -> str:
    return _checked(file.read_text("utf-8-sig", errors="replace"))


async def _given_by(function: Callable[[], object]) -> str:
    """A plain function may wait for its issuer, which must not hold up the heartbeats."""
    try:
        token = function() if inspect.iscoroutinefunction(function) else await in_thread(function)
        token = await token if inspect.isawaitable(token) else token
    except Exception as error:  # its words may quote a secret, and ours may reach a task's caller
        detail = f"the token's function raised {type(error).__name__}"
        raise Unavailable("token_unavailable", detail) from error
    try:
        return _checked(token)
    except ValueError as error:
        raise InvalidRequest("invalid_token", f"the token's function: {error}") from None


def _checked(token: object) -> str:
    text = token.strip() if isinstance(token, str) else ""
    if not text or not all("!" <= each <= "~" for each in text):
        raise ValueError("expected a token, which is ASCII text without spaces")
    return text
