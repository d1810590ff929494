"""The front page's four charts of the last hour, a bar for each minute."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from agent_reach_hosting.protocol.overview import Minute
from agent_reach_registry.console.formats import counted, duration

_LEAST_HEIGHT = 0.04  # so that one failure shows beside a thousand


class Bar(NamedTuple):
    slot: int
    height: float  # from 0 to 1
    label: str


class Chart(NamedTuple):
    name: str
    title: str
    figure: str
    scale: str  # the highest bar's value
    tone: str
    bars: list[Bar]


def charts(minutes: Sequence[Minute], queued_now: int) -> list[Chart]:
    if not minutes:
        return []
    ended, failed = sum(each.ended for each in minutes), sum(each.failed for each in minutes)
    latest_ms = next((each.median_ms for each in reversed(minutes) if each.median_ms), None)

    def chart(
        name: str, title: str, figure: str, tone: str, field: str, say: Callable[[float], str]
    ) -> Chart:
        values = [getattr(each, field) or 0 for each in minutes]
        top = max(values)
        bars = [
            Bar(slot, max(value / top, _LEAST_HEIGHT), f"{minute.at:%H:%M} UTC: {say(value)}")
            for slot, (minute, value) in enumerate(zip(minutes, values, strict=True))
            if value
        ]
        return Chart(name, title, figure, f"peak {say(top)}" if top else "", tone, bars)

    return [
        chart("rate", "Tasks ended", f"{ended:,}", "busy", "ended", _a_minute),
        chart("failures", "Failed", f"{failed:,}", "bad", "failed", _a_minute),
        chart("queue", "Queued now", f"{queued_now:,}", "idle", "queued", _tasks),
        chart("time", "Median time", _took(latest_ms), "quiet", "median_ms", _took),
    ]


def _a_minute(count: float) -> str:
    return f"{count:,}/min"


def _tasks(count: float) -> str:
    return counted(int(count), "task")


def _took(ms: float | None) -> str:
    return duration(ms / 1000) if ms else "none"
