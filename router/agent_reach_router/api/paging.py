"""Query parameters that tasks and calls have in common."""

import contextlib
import math

from agent_reach.protocol.errors import invalid_field
from agent_reach_hosting.exchange import Query, Wait
from agent_reach_router.journal.pages import Position

BACKWARDS = "back_"  # starts the cursor of a previous page


class WaitQuery(Query):
    wait: Wait | None = None


def cursor_of(position: Position | None) -> str | None:
    return position and f"{position.created_at!r}_{position.id}"


def position_of(cursor: str | None) -> Position | None:
    if not cursor:
        return None
    created_at, _, last_id = cursor.partition("_")
    with contextlib.suppress(ValueError):
        if math.isfinite(float(created_at)):
            return Position(float(created_at), last_id)
    raise invalid_field("/cursor", "is not the `next` of an earlier page")
