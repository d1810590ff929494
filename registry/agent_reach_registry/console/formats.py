"""Values as people read them: the templates' filters."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import groupby
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec
from markupsafe import Markup, escape

from agent_reach.protocol import codec
from agent_reach.protocol.calls import CallRecord
from agent_reach.protocol.files import files_in
from agent_reach.protocol.tasks import Attempt
from agent_reach_hosting.invisible import escape_invisible
from agent_reach_hosting.protocol import spending
from agent_reach_hosting.protocol.waiting import awaited, has_returned, when_due
from agent_reach_registry.health import TREND_SAMPLES

_TONES = {
    "good": "alive succeeded done handoff delivered answered received slept",
    "busy": "running compensating",
    "idle": "waiting suspended start_at earlier_turn signal timer",
    "warn": "late down awaiting_approval awaiting_input needs_human paused rejected degraded "
    "unknown held half_open warning compensated missed agent_away no_agent backoff retry_later",
    "bad": "failed timed_out unrouted refused open error critical compensation_failed "
    "agent_unreachable skill_failing failing unreachable not_connected lost",
}
_TONE_OF = {state: tone for tone, states in _TONES.items() for state in states.split()}

_JSON_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(:?)')
_MAX_COLOURED_CHARS = 20_000
_TEXT_FIELDS = {"text", "message", "content", "prompt", "question", "query", "reply", "answer"}


def tone(state: object) -> str:
    return _TONE_OF.get(str(state), "quiet")


def words(name: object) -> str:
    return str(name).replace("_", " ")


def sentence(text: str) -> str:
    """An error's detail, which begins in lower case, as a sentence. A leading name stays as is."""
    first = text.partition(" ")[0].removesuffix(",")
    return (text[:1].upper() + text[1:] if first.isalpha() else text).rstrip(".") + "."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def short(number: float) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6)):
        if number >= size:
            return f"{number / size:,.1f}{unit}"
    return f"{number:,.0f}"


def size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else counted(count, "byte")


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if 0 < seconds < 0.01 else 0}f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def roughly(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{int(seconds // size)} {unit}"
    return f"{max(int(seconds), 0)} s"


def utc(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def as_moment(text: str) -> datetime:
    return datetime.fromisoformat(text)


def in_zone(moment: datetime, zone: str) -> str:
    try:
        return moment.astimezone(ZoneInfo(zone)).strftime("%Y-%m-%d %H:%M:%S %Z")
    except ZoneInfoNotFoundError:  # the router's machine knows it, and this one does not
        return utc(moment)


def json_text(value: Any, indent: int = 2) -> str:
    return escape_invisible(msgspec.json.format(codec.to_json(value), indent=indent).decode())


def brief(value: Any, max_chars: int = 300) -> str:
    """Any value on one line. Text goes without quotes."""
    text = value if isinstance(value, str) else json_text(value, indent=0)
    return text if len(text) <= max_chars else text[:max_chars] + "…"


def last_of(its_id: str) -> str:
    """The end of an id, which is where those that were made together differ."""
    return its_id if len(its_id) <= 12 else f"…{its_id[-8:]}"


def as_text(message: Any) -> str | None:
    """What a message says, if it is text or only wraps one, as `{"text": …}` does."""
    if isinstance(message, dict) and len(message) == 1 and message.keys() <= _TEXT_FIELDS:
        [message] = message.values()
    return message if isinstance(message, str) else None


def coloured(text: str) -> Markup:
    """JSON text as HTML."""
    if len(text) > _MAX_COLOURED_CHARS:
        return escape(text)
    html, end = list[str](), 0
    for found in _JSON_STRING.finditer(text):
        kind = "key" if found[2] else "string"
        html += escape(text[end : found.start()]), f'<span class="{kind}">{escape(found[1])}</span>'
        end = found.end(1)
    return Markup("".join([*html, escape(text[end:])]))


def polyline(trend: Sequence[float], width: int, height: int) -> str:
    """The points of a trend, with the newest at the right edge."""
    step, newest = width / TREND_SAMPLES, len(trend) - 1
    return " ".join(
        f"{width - (newest - index) * step:.1f},{(1 - score) * height:.1f}"
        for index, score in enumerate(trend)
    )


def payload_first(pending: dict[str, Any]) -> dict[str, Any]:
    """The same fields, with what a person most needs to check at the top."""
    first = ("step_id", "agent_id", "skill_id", "payload", "method", "path", "body", "params")
    ordered = {key: pending[key] for key in first if key in pending} | pending
    for key in ("may_repeat", "by", "editable"):  # which the card shows by itself
        ordered.pop(key, None)
    if "body" in pending and pending["body"] == pending.get("params"):
        ordered.pop("params", None)
    return ordered


def outcome(call: CallRecord) -> str:
    """Its state, unless that would make a refusal look like a success."""
    return "refused" if call.state == "delivered" and call.failure else call.state


def turns(attempts: Sequence[Attempt]) -> list[tuple[Attempt, int]]:
    """Each agent's last attempt at each hop, with how many it made in a row."""
    runs = (list(run) for _, run in groupby(attempts, lambda each: (each.hop, each.agent_id)))
    return [(run[-1], 1 + sum(each.status != "suspended" for each in run[:-1])) for run in runs]


def history(call: CallRecord) -> list[tuple[datetime, object]]:
    steps: list[tuple[datetime, object]] = [(each.at, each) for each in call.interventions]
    steps += [(each.at, each) for each in call.findings]
    steps += [(each.started_at, each) for each in call.attempts]
    return sorted(steps, key=lambda step: step[0])


_ALL: list[Callable[..., Any]] = [
    *(tone, words, sentence, counted, duration, roughly, utc, json_text, brief, coloured),
    *(polyline, payload_first, outcome, history, as_text, awaited, when_due, has_returned, short),
    *(spending.amount, spending.group_cost, spending.tokens, spending.has_spent, spending.limits),
    *(spending.model_use, size, files_in, in_zone, as_moment, last_of, turns),
]
FILTERS = {each.__name__: each for each in _ALL}
