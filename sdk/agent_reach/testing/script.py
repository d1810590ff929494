"""What a test says that the world will answer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from agent_reach.agent.outcomes import Fail
from agent_reach.protocol.errors import AgentReachError

# Raised by a script's function, these are its answer. Anything else is a fault in the test.
_OUTCOMES = TimeoutError, Fail, AgentReachError


class NotScripted(BaseException):
    """The handler has asked for something that its test did not foresee.

    `except Exception` lets it through, or the handler would take it for a failure to deal with.
    """


@dataclass(frozen=True)
class Reply:
    """A target's reply, for when its status or its headers matter."""

    data: Any = None
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict[str, str])


class Script:
    """Entries by name. Each is a value, a function of the request, or an iterator of either."""

    def __init__(self, argument: str, entries: Mapping[str, Any] | None, *, once: bool = False):
        """With `once`, a plain value is used up, as an answer or a signal is."""
        if not isinstance(entries, Mapping | None):
            raise TypeError(
                f"`{argument}` must be a dict, not {type(entries).__name__}; "
                f"a function is one of its entries, as in {argument}={{name: function}}"
            )
        self._argument = argument
        self._entries = {
            name: iter([entry]) if once and _is_plain(entry) else entry
            for name, entry in (entries or {}).items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def take(self, name: str, request: Any, what: str) -> Any:
        """An outcome that is an exception is returned, not raised."""
        if name not in self._entries:
            known = ", ".join(map(repr, self._entries)) or "nothing"
            raise NotScripted(
                f"{what} is not scripted; `{self._argument}` has {known}. "
                f"Give FakeHop({self._argument}={{{name!r}: ...}})"
            )
        entry = self._entries[name]
        try:
            if isinstance(entry, Iterator):
                entry = next(entry)
            if entry is TimeoutError:
                return TimeoutError()
            return entry(request) if callable(entry) else entry
        except _OUTCOMES as outcome:
            return outcome
        except StopIteration:
            raise NotScripted(
                f"{what} is not scripted, as {self._argument}[{name!r}] is used up. "
                "Give several as iter([...])"
            ) from None
        except Exception as error:
            raise NotScripted(f"{self._argument}[{name!r}] has raised {error!r}") from error


def _is_plain(entry: Any) -> bool:
    return not (callable(entry) or isinstance(entry, Iterator))
