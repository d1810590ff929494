"""Records and timelines for people. What came from agents and callers stays plain text."""

import re
from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from agent_reach.protocol import codec
from agent_reach.protocol.tasks import Attempt, Event

_MAX_RESULT_CHARS = 200
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(value: object, style: str = "") -> Text:
    """Neither rich's markup nor the terminal's escape codes take effect in it."""
    return Text(_CONTROL.sub("\N{REPLACEMENT CHARACTER}", str(value)), style)


def timeline(events: Sequence[Event]) -> Table:
    table = Table("ms", "hop", "event", "detail", box=None, pad_edge=False)
    table.columns[0].justify = "right"
    for event in events:
        elapsed_ms = (event.at - events[0].at).total_seconds() * 1000
        table.add_row(f"{elapsed_ms:.0f}", str(event.hop), plain(event.type), plain(summary(event)))
    return table


def attempts(tried: Sequence[Attempt]) -> Table:
    table = Table("hop", "agent", "skill", "status", "result", box=None, pad_edge=False)
    for each in tried:
        result = each.error.detail if each.error else _outline(each.output)
        cells = each.hop, each.agent_id, each.skill_id, each.status, result[:_MAX_RESULT_CHARS]
        table.add_row(*map(plain, cells))
    return table


def summary(event: Event) -> str:
    match event.type, event.data:
        case "attempt_started", {"agent_id": agent_id, "skill_id": skill_id}:
            return f"{agent_id} runs {skill_id}"
        case "attempt_finished" | "finished", {"error": {"code": code, "detail": detail}}:
            return f"{code}: {detail}"
        case ("attempt_finished", {"status": word}) | ("finished", {"state": word}):
            return str(word)
        case "handoff", {"next": wanted, "context_change": {"added": added}}:
            to = wanted.get("skill_id") or ", ".join(wanted.get("tags", []))
            news = [
                f"{key.rpartition('/')[2]}: {_brief(value)}"
                for key, value in added.items()
                if value
            ]
            return "; ".join([f"to {to}", *news])
        case "log", {"message": message}:
            return str(message)
    return _brief(event.data)


def _outline(output: object) -> str:
    """An output in a line: a text's first, or an object's fields with lists as their lengths."""
    if isinstance(output, dict):
        return ", ".join(
            f"{len(value)} {key}" if isinstance(value, list | dict) else f"{key}: {_brief(value)}"
            for key, value in output.items()
        )
    return "no output" if output is None else _brief(output).partition("\n")[0]


def _brief(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_brief, value))
    return value if isinstance(value, str) else codec.to_json(value).decode()
