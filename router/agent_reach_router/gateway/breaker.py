"""A circuit breaker: after a run of failures, spare the target a while, then try one request."""

from dataclasses import dataclass
from typing import Literal

from agent_reach_hosting.settings.targets import Breaker


@dataclass(slots=True)
class Circuit:
    """`now` is monotonic. With no settings, it never opens."""

    settings: Breaker | None
    failures: int = 0  # in a row
    open_until: float = 0.0

    def state(self, now: float) -> Literal["closed", "open", "half_open"]:
        """Only a success closes it. After the cooldown it is half open, until a request tells."""
        if self.settings is None or self.failures < self.settings.failures:
            return "closed"
        return "open" if now < self.open_until else "half_open"

    def is_open(self, now: float) -> bool:
        return self.state(now) == "open"

    def lets_through(self, now: float) -> bool:
        if self.settings is None or self.failures < self.settings.failures:
            return True
        if now < self.open_until:
            return False
        self.open_until = now + self.settings.cooldown_ms / 1000  # for all but this one probe
        return True

    def record(self, failed: bool, now: float) -> None:
        self.failures = self.failures + 1 if failed else 0
        if self.settings is not None and self.failures >= self.settings.failures:
            self.open_until = now + self.settings.cooldown_ms / 1000
