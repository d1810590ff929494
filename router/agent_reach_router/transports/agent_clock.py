"""An agent's clock as this router knows it, so that the agent can tell how old a hop is.

A reading is already old when it arrives, so the time reckoned from it is never later than the
agent's own. A hop may thus look older than it is, which costs a round trip, but not newer.
"""

import math

# In this time, clocks that differ by 500 parts in a million drift apart by 0.3 seconds.
_KEEP_READING_SEC = 600


class AgentClock:
    """`now` is the router's monotonic time."""

    def __init__(self) -> None:
        self._reading, self._read_at = 0.0, -math.inf

    def set(self, reading: str | bytes, now: float) -> None:
        try:
            seconds = float(reading)
        except ValueError:
            return
        if math.isfinite(seconds):
            self._reading, self._read_at = seconds, now

    def at(self, now: float) -> float:
        """0 if it is not known, which makes any hop look old."""
        since_sec = now - self._read_at
        return self._reading + since_sec if since_sec <= _KEEP_READING_SEC else 0.0
