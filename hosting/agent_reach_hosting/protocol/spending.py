"""Costs, budgets and model calls, in the words that the pages and the command line both use.

A cost has no currency: it is in whatever unit the targets' prices are.
"""

import math
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from agent_reach.protocol.tasks import Error, Event
from agent_reach.protocol.usage import Budget, Usage, UsageGroup

DIVERGED = (
    "No earlier attempt sent this request, so the retry takes its own path from here. Look for a "
    "time, a random id or a changed tool result in the prompt, and keep it with hop.step."
)


class BudgetStatus(Struct):
    """An identity's budget, and what it has spent as an agent or through its tasks."""

    identity_id: str
    per: str
    since: datetime  # when the present period began
    cost: float | None
    tokens: int | None
    spent_cost: float
    spent_tokens: int


class ModelUse(Struct):
    """The data of a `model_call` event, or of a `usage` event, which has no target."""

    target_id: str | None = None
    model: str = ""
    error: Error | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: float | None = None
    duration_ms: float = 0
    estimated: bool = False
    replayed: bool = False
    diverged: bool = False
    prompt: Any = None

    @property
    def state(self) -> str:
        if self.error:
            return "refused" if self.error.code == "budget_exceeded" else "failed"
        return "replayed" if self.replayed else "done" if self.target_id else "reported"

    @property
    def charge(self) -> str:
        """Empty if there was none."""
        if not (self.input_tokens or self.output_tokens or self.cost):
            return ""
        return f"{tokens(self)}, cost {amount(self.cost)}{' (estimated)' * self.estimated}"


def model_use(event: Event) -> ModelUse | None:
    if event.type not in ("model_call", "usage"):
        return None
    try:
        return msgspec.convert(event.data, ModelUse)
    except msgspec.ValidationError:  # a part of it is redacted
        return None


def amount(cost: float | None) -> str:
    """With three digits or more, so that a small cost never reads as nothing."""
    if not cost:
        return "unknown" if cost is None else "0"
    places = max(2 - math.floor(math.log10(cost)), 2)
    whole, _, fraction = f"{cost:,.{places}f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}"


def group_cost(group: UsageGroup) -> str:
    return amount(group.cost) + " + unknown" * bool(group.cost and group.unpriced_calls)


def tokens(used: Usage | ModelUse) -> str:
    cached = f" ({used.cached_tokens:,} cached)" if used.cached_tokens else ""
    return f"{used.input_tokens:,} in{cached}, {used.output_tokens:,} out"


def has_spent(used: Usage) -> bool:
    return used != Usage(tasks=used.tasks)


def limits(budget: Budget) -> str:
    counts = {"token": budget.tokens, "task": budget.tasks}
    parts = [] if budget.cost is None else [f"cost {amount(budget.cost)}"]
    parts += (f"{n:,} {noun}{'s' * (n != 1)}" for noun, n in counts.items() if n is not None)
    return ", ".join(parts) or "no limit"
