"""How a command ends: with a code that a script can trust, and at most one line of complaint."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from enum import IntEnum

import click

from agent_reach.net.tokens import FILE_VARIABLE
from agent_reach.protocol.errors import AccessDenied, AgentReachError, Unavailable
from agent_reach_cli.escapes import one_line


class Exit(IntEnum):
    OK = 0
    FAILED = 1  # the command ran, and the answer is no
    USAGE = 2
    PENDING = 3  # the task or the call has not ended
    REFUSED = 4
    UNAVAILABLE = 5
    # As a shell reports a death by SIGINT and by SIGPIPE.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class CommandError(click.ClickException):
    def __init__(self, code: Exit, detail: str) -> None:
        super().__init__(one_line(detail))
        self.exit_code = code  # type: ignore[misc]  # click reads it from the instance


@contextlib.contextmanager
def without_tracebacks() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if sys.stdout.isatty() else "utf-8"  # what is piped must lose nothing
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        yield
    except AgentReachError as error:
        is_away = isinstance(error, Unavailable) or error.code == "unexpected_reply"
        code = Exit.UNAVAILABLE if is_away or error.status >= 500 else Exit.REFUSED
        raise CommandError(code, explained(error)) from None
    except (KeyboardInterrupt, click.Abort):
        advice = click.get_current_context().meta.get(_ADVICE)
        click.echo(f"Interrupted; {advice}" if advice else "Interrupted.", err=True)
        sys.exit(Exit.INTERRUPTED)
    except BrokenPipeError:
        for stream in (sys.stdout, sys.stderr):  # or Python's last flush would complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(Exit.PIPE_CLOSED)
    except UnicodeEncodeError as error:
        raise CommandError(Exit.USAGE, f"{error.object!a} is not valid text") from None


_ADVICE = "agent_reach.advice"


def if_cut_short(advice: str) -> None:
    """What the user must know should Ctrl-C or an outage end the command from here on."""
    click.get_current_context().meta[_ADVICE] = one_line(advice)


def explained(error: AgentReachError) -> str:
    variable = FILE_VARIABLE if os.environ.get(FILE_VARIABLE) else "AGENT_REACH_TOKEN"
    detail, has_token = error.detail, bool(os.environ.get(variable))
    if error.code == "unauthenticated":
        fault = "not one" if has_token else "not set"
        detail = f"a known token is needed, and {variable} is {fault}"
    may_go_on = error.status >= 500 or (has_token and isinstance(error, AccessDenied))
    advice = click.get_current_context().meta.get(_ADVICE)
    return f"{detail}; {advice}" if advice and may_go_on else detail
