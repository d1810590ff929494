"""Errors, split by whose fault they are.

A service turns one into an RFC 9457 problem, and the SDK turns that back into the same class.
"""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from msgspec import Struct


class FieldError(Struct, frozen=True):
    pointer: str  # RFC 6901; empty for the whole document
    detail: str

    def __str__(self) -> str:
        return f"{self.pointer}: {self.detail}" if self.pointer else self.detail


class Problem(Struct, omit_defaults=True):
    title: str
    status: int
    code: str
    detail: str
    errors: tuple[FieldError, ...] = ()
    record: Any = None


class AgentReachError(Exception):
    """The root of Agent-Reach's errors. `code` is stable; `detail` is for people.

    Where an earlier task or call is the cause, `record` is that one's.
    """

    status = 500
    # Of the task or the call that the SDK was sending or waiting for. With it, a repeat rejoins.
    task_id: str | None = None
    request_id: str | None = None

    def __init__(
        self,
        code: str,
        detail: str,
        *,
        status: int | None = None,
        errors: Sequence[FieldError] = (),
        retry_after_sec: float | None = None,
        record: Any = None,
    ) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail
        self.status = status or self.status
        self.errors = tuple(errors)
        self.retry_after_sec = retry_after_sec
        self.record = record

    def __str__(self) -> str:
        return self.detail

    def to_problem(self) -> Problem:
        title = HTTPStatus(self.status).phrase
        return Problem(title, self.status, self.code, self.detail, self.errors, self.record)


class InvalidRequest(AgentReachError):
    """The request is wrong, and sending it again will not help. `errors` names the fields."""

    status = 422


class AccessDenied(AgentReachError):
    """The token is missing or unknown (401), or its identity may not do this (403)."""

    status = 403


class NotFound(AgentReachError):
    """There is no such thing, or it belongs to another identity."""

    status = 404


class Conflict(AgentReachError):
    """The request does not fit the present state: something else happened first."""

    status = 409


class Unavailable(AgentReachError):
    """The service is unreachable, stopping or at a limit. The same request may work later."""

    status = 503

    @property
    def is_outage(self) -> bool:
        """Whether another router, or this one in a moment, may answer differently."""
        return self.status != 429 and self.code != "switched_off"


_BY_STATUS: dict[int, type[AgentReachError]] = {
    400: InvalidRequest,
    401: AccessDenied,
    403: AccessDenied,
    404: NotFound,
    409: Conflict,
    413: InvalidRequest,
    422: InvalidRequest,
    429: Unavailable,
    502: Unavailable,
    503: Unavailable,
    504: Unavailable,
}


def from_problem(problem: Problem, retry_after_sec: float | None = None) -> AgentReachError:
    return _BY_STATUS.get(problem.status, AgentReachError)(
        problem.code,
        problem.detail,
        status=problem.status,
        errors=problem.errors,
        retry_after_sec=retry_after_sec,
        record=problem.record,
    )


def invalid_field(pointer: str, detail: str, code: str = "invalid_request") -> InvalidRequest:
    error = FieldError(pointer, detail)
    return InvalidRequest(code, str(error), errors=[error])


def reused(field: str, first_use: str, record: Any) -> InvalidRequest:
    """A name that comes again with other content is refused, not given the first one's result."""
    error = FieldError(f"/{field}", f"was used before, for {first_use}; give this one its own")
    return InvalidRequest(f"{field}_reused", str(error), errors=[error], record=record)


def missing_extra(name: str) -> AgentReachError:
    detail = (
        f"this needs the {name} extra; in a checkout of Agent-Reach, run: pip install '.[{name}]'"
    )
    return AgentReachError("missing_extra", detail)


def missing_services() -> AgentReachError:
    detail = (
        "this needs the services, and only agent-reach-sdk is installed; in a checkout of "
        "Agent-Reach, run: pip uninstall agent-reach-sdk && pip install ."
    )
    return AgentReachError("missing_services", detail)
