"""Cron expressions as people write them, respelt for cronsim."""

import re
from datetime import datetime

from cronsim import CronSim, CronSimError

_MACROS = {
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
    "@MONTHLY": "0 0 1 * *",
    "@WEEKLY": "0 0 * * 0",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@HOURLY": "0 * * * *",
}
_SPANS = {"weekday": 7, "month": 12, "day": 31, "hour": 24, "minute": 60, "second": 60}
_WHOLE_NAME = re.compile(
    "SUNDAY|MONDAY|TUESDAY|WEDNESDAY|THURSDAY|FRIDAY|SATURDAY|JANUARY|FEBRUARY|MARCH|APRIL|JUNE"
    "|JULY|AUGUST|SEPTEMBER|OCTOBER|NOVEMBER|DECEMBER"
)
_RANGE_TO_SUNDAY = re.compile(r"\b(?!SUN-|0-)(\w+)-(?:SUN|0)\b")
_EXPECTED = "expected minute, hour, day, month and weekday"


def normalised(typed: str) -> str:
    """Raises ValueError for one that is no cron expression, or would not do what it says."""
    text = _WHOLE_NAME.sub(lambda name: name[0][:3], typed.strip().upper())
    if text.startswith("@") and text not in _MACROS:
        raise ValueError(f"{_EXPECTED}, or one of {', '.join(_MACROS).lower()}")
    parts = _MACROS.get(text, text).split()
    if len(parts) not in (5, 6):
        raise ValueError(f"wrong number of fields; {_EXPECTED}")
    fields = dict(zip(_SPANS, reversed(parts), strict=False))
    if "second" in fields and fields["day"] == "?" and re.search(r"(?<![#/])\d", fields["weekday"]):
        raise ValueError(
            "name the weekday, as MON: Quartz counts from Sunday, and cron from Monday"
        )
    for name, field in fields.items():
        if any(int(step) > _SPANS[name] for step in re.findall(r"/([0-9]+)", field)):
            detail = (
                f"a step counts within its field, so that of the {name} is {_SPANS[name]} at most"
            )
            raise ValueError(f"{detail}; list the times, in several schedules if need be")
        if field == "?" and name in ("day", "weekday"):
            fields[name] = "*"
    fields["weekday"] = _RANGE_TO_SUNDAY.sub(r"\1-7", fields["weekday"])
    expression = " ".join(reversed(fields.values()))
    try:
        CronSim(expression, datetime.min)
    except CronSimError as error:
        raise ValueError(f"{str(error).lower()}; {_EXPECTED}") from None
    return expression
