"""What commands take in: JSON, times, and the description of a task."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar

import click
import msgspec

from agent_reach.protocol import codec
from agent_reach.protocol.tasks import Task
from agent_reach.protocol.usage import Budget
from agent_reach_cli.exits import CommandError, Exit

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def read_json(name: str) -> Any:
    """From a file, or from stdin for `-`."""
    try:
        with click.open_file(name, "rb") as file:
            return _parse(file.read(), "stdin" if name == "-" else name)
    except OSError as error:
        raise CommandError(Exit.USAGE, f"cannot read {name}: {error.strerror}") from None


def json_argument(text: str, option: str) -> Any:
    """JSON itself, `@FILE`, or `-` for stdin."""
    if text == "-" or text.startswith("@"):
        return read_json(text.removeprefix("@"))
    return _parse(os.fsencode(text), option, "; give JSON, @FILE or -")


def _parse(content: bytes, source: str, hint: str = "") -> Any:
    """The standard library's parser, because it names lines and reads what PowerShell writes."""
    try:
        return json.loads(
            content, parse_float=_finite, parse_constant=_finite, object_pairs_hook=_unique
        )
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos :][:3]) if error.doc[error.pos :].strip() else "the end"
        raise CommandError(
            Exit.USAGE, f"{source} is not valid JSON: {error}, at {found}{hint}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise CommandError(Exit.USAGE, f"{source} is not valid JSON: {error}{hint}") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a number that can be sent")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def shaped(value: Any, kind: type[T], source: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise CommandError(Exit.USAGE, f"{source}: {codec.refusal(error)}") from None


def value_from(text: str | None, data: str | None) -> Any:
    """Of `value_options`. None if neither is given."""
    if text is not None and data is not None:
        raise click.UsageError("give only one of --text and --data")
    return text if data is None else json_argument(data, "--data")


def _moment(sign: int, ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    """A duration counts from now, in the direction of `sign`."""
    if text is None:
        return None
    with contextlib.suppress(ValueError, OverflowError):
        if span := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text):
            offset = timedelta(**{_UNITS[span[2]]: sign * float(span[1])})
            return (datetime.now(UTC) + offset).isoformat()
        return datetime.fromisoformat(text).astimezone(UTC).isoformat()
    what = "an age" if sign < 0 else "a delay"
    raise click.BadParameter(f"expected {what} such as 15m, or a time such as 2030-01-31T09:00")


def _labels(
    ctx: click.Context, param: click.Parameter, given: tuple[str, ...]
) -> dict[str, str] | None:
    labels = dict(each.partition(":")[::2] for each in given)
    if len(labels) < len(given) or not all(key and value for key, value in labels.items()):
        raise click.BadParameter("expected KEY:VALUE, and each key once")
    return labels or None


def _not_empty(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text == "":  # a script's unset variable, which as a filter would match everything
        raise click.BadParameter("it is empty")
    return text


def _seconds(ctx: click.Context, param: click.Parameter, sec: float | None) -> float | None:
    if sec is not None and not 0 <= sec < math.inf:
        raise click.BadParameter("expected a number of seconds, 0 or more")
    return sec


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


since_option = click.option(
    "--since",
    metavar="WHEN",
    callback=partial(_moment, -1),
    help="An age (15m, 2h, 7d) or an ISO time.",
)
until_option = click.option(
    "--until", metavar="WHEN", callback=partial(_moment, -1), help="An age or an ISO time."
)
start_option = click.option(
    "--start-at",
    metavar="WHEN",
    callback=partial(_moment, 1),
    help="A delay (15m, 2h, 7d) or an ISO time.",
)


def limit_option(default: int, meaning: str = "The most to show.") -> Callable[[F], F]:
    return click.option(
        "-n",
        "--limit",
        type=click.IntRange(1),
        metavar="N",
        default=default,
        show_default=True,
        help=meaning,
    )


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
note_option = click.option("--note", default="", metavar="TEXT", help="Why, for operators only.")
finding_options = together(
    click.option("--applied/--not-applied", default=None, help="Whether the call did arrive."),
    click.option("--result", metavar="JSON", help="With --applied, what the target answered."),
    click.option("--same-as", metavar="CALL_ID", help="The call that this one repeats."),
)
value_options = together(
    click.option("-t", "--text", metavar="TEXT", help="Send this text, as it is."),
    click.option("-d", "--data", metavar="JSON", help="Send JSON, @FILE, or - for stdin."),
)
# They describe a new task, and find it again in a list.
origin_options: Callable[[Any], Any] = together(
    click.option(
        "--session",
        "session_id",
        metavar="ID",
        callback=_not_empty,
        help="The session that it is part of.",
    ),
    click.option(
        "--on-behalf-of", metavar="USER", callback=_not_empty, help="The end user that it is for."
    ),
    click.option(
        "-l",
        "--label",
        "labels",
        metavar="KEY:VALUE",
        multiple=True,
        callback=_labels,
        help="A label that it has.",
    ),
)
wait_option = click.option(
    "--wait",
    "wait_sec",
    type=float,
    callback=_seconds,
    metavar="SECONDS",
    help="Stop waiting after this long; the work goes on.",
)

budget_options: Callable[[Any], Any] = together(
    click.option("--budget-cost", type=float, metavar="AMOUNT", help="The most that it may cost."),
    click.option("--budget-tokens", type=int, metavar="N", help="The most tokens, in and out."),
    click.option("--budget-tasks", type=int, metavar="N", help="The most tasks, with sub-tasks."),
)


def take_limits(options: dict[str, Any]) -> dict[str, Any]:
    """Removes `budget_options`, and returns those that were given."""
    limits = {name: options.pop(f"budget_{name}", None) for name in Budget.__struct_fields__}
    return {name: limit for name, limit in limits.items() if limit is not None}


def amended(budget: Budget | None, limits: dict[str, Any]) -> Budget:
    """A limit that is not given stays as it was."""
    return shaped(msgspec.to_builtins(budget or Budget()) | limits, Budget, "the budget")


# Each is named as the field of Task that it fills.
task_options: Callable[[Any], Any] = together(
    click.argument("tags", nargs=-1, metavar="[TAG]..."),
    click.option("-s", "--skill", "skill_id", metavar="ID", help="Ask for this very skill."),
    click.option("-i", "--intent", metavar="TEXT", help="What is wanted, in free text."),
    click.option("-f", "--flow", metavar="ID", help="Run this flow of server.yaml."),
    click.option("-p", "--payload", metavar="JSON", help="JSON, @FILE, or - for stdin."),
    click.option("--context", metavar="JSON", help="The first context, given like the payload."),
    click.option(
        "--fallback-tag", "fallback_tags", metavar="TAG", multiple=True, help="Who is tried last."
    ),
    click.option("--zone", metavar="ZONE", help="Keep every hop in this zone."),
    click.option("--policy", metavar="NAME", help="How to choose: health, cheapest or a plug-in."),
    click.option("--affinity-key", metavar="KEY", help="The same key prefers the same instance."),
    origin_options,
    click.option(
        "--task",
        "base",
        metavar="JSON",
        help="A whole task, with any field of the API's. Other options replace its fields.",
    ),
)


def task_from(base: str | None, **options: Any) -> Task:
    limits = take_limits(options)
    fields = {name: value for name, value in options.items() if value not in (None, ())}
    if [base, options["payload"], options["context"]].count("-") > 1:
        raise CommandError(Exit.USAGE, "only one option can read stdin")
    if stray := next((tag for tag in options["tags"] if tag.startswith(("{", "@"))), None):
        raise CommandError(Exit.USAGE, f"{stray} would be taken for a tag; put --payload before it")
    for name in fields.keys() & {"payload", "context"}:
        fields[name] = json_argument(fields[name], f"--{name}")
    if base is not None:
        fields = shaped(json_argument(base, "--task"), dict[str, Any], "--task") | fields
    if not fields:
        raise click.UsageError("say who should do it: give tags, --skill, --intent or --flow")
    task = shaped(fields, Task, "the task")
    return msgspec.structs.replace(task, budget=amended(task.budget, limits)) if limits else task


class ListsByDefault(click.Group):
    """`agent-reach calls --state failed` means `agent-reach calls list --state failed`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names):
            args = ["list", *args]
        return super().parse_args(ctx, args)
