"""What a request met at its target. Whatever retries, falls back or reports success reads this.

An error status does not show that nothing was done: a proxy or a timeout handler may answer for a
server that goes on to act. So a request counts as not applied only where the reply says so.
"""

from collections.abc import Container
from typing import Literal

Effect = Literal["not_applied", "perhaps_applied", "refused", "applied"]

# The statuses that say "not now". Some model providers use 529.
THROTTLED = 429, 503, 529


def classify(
    status: int,
    *,
    is_read: bool = False,
    has_retry_after: bool = False,
    retry_statuses: Container[int] = (),
) -> Effect:
    """With no status to go by: a request that never left is not applied, and any other may be."""
    if status == 429 or (status == 503 and has_retry_after) or status in retry_statuses:
        return "not_applied"
    if 200 <= status < 300 or status == (304 if is_read else 303):
        return "applied"
    if 400 <= status < 500 or status in (307, 308) or (is_read and is_redirect(status)):
        return "refused"
    return "perhaps_applied"  # 301 and 302 too: many servers answer so after a POST that worked


def is_redirect(status: int) -> bool:
    return 300 <= status < 400
