"""What the timeline, the log, the metrics and the traces learn of a model call.

Metrics and spans follow OpenTelemetry's conventions for generative AI.
"""

from typing import Any

from msgspec import Struct, to_builtins

from agent_reach.net import tracing
from agent_reach.protocol.tasks import Error
from agent_reach_hosting import log
from agent_reach_router import metrics
from agent_reach_router.journal.usage import Totals
from agent_reach_router.models.apis import Tokens
from agent_reach_router.models.ledger import ModelCall
from agent_reach_router.redaction import Mask


class Result(Struct, kw_only=True):
    status: int | None = None  # the provider's
    error: Error | None = None
    tokens: Tokens | None = None  # None if nothing was paid for
    cost: float | None = 0.0
    estimated: bool = False
    replayed: bool = False
    diverged: bool = False
    is_unread: bool = False  # its client had left
    reply_model: str = ""

    @property
    def totals(self) -> Totals:
        if self.tokens is None:
            return Totals(replayed_calls=int(self.replayed))
        return Totals(*self.tokens[:3], self.cost or 0.0, int(self.cost is None), 1)


def event(call: ModelCall, result: Result, now: float) -> dict[str, Any]:
    data = _facts(call, result, now)
    if call.request.prompt is not None and not result.replayed:
        mask = Mask(tuple(each.casefold() for each in call.target.redact))
        data["prompt"] = mask.having_seen(call.request.prompt).apply(call.request.prompt)
    return data


def report(call: ModelCall, result: Result, now: float) -> None:
    who, target, model = call.payer.spender, call.target, call.request.model
    task_id = call.task.id if call.task else None
    log.info("model_call", task_id=task_id, agent_id=who.agent_id, **_facts(call, result, now))
    operation = "embeddings" if call.request.endpoint == "embeddings" else "chat"
    labels, tokens = (model, operation, target.api or ""), result.tokens or Tokens()
    error = result.error.code if result.error else None
    if result.replayed:
        metrics.model_replays[labels].inc()
    else:
        metrics.model_seconds[*labels, error or ""].observe(max(now - call.began, 0))
    if result.tokens:
        metrics.model_tokens[*labels, "input"].observe(tokens.input)
        metrics.model_tokens[*labels, "output"].observe(tokens.output)
        metrics.model_cost[labels].inc(result.cost or 0)
    if tracing.is_on():
        facts: dict[str, Any] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": target.api,
            "gen_ai.request.model": model,
            "gen_ai.response.model": result.reply_model or None,
            "gen_ai.usage.input_tokens": tokens.input,
            "gen_ai.usage.output_tokens": tokens.output,
            "gen_ai.usage.cache_read.input_tokens": tokens.cached,
            "server.address": target.url.host,
            "server.port": target.url.port,
            "error.type": error,
            "target_id": target.id,
            "cost": result.cost,
            "replayed": result.replayed,
        }
        title, times = f"{operation} {model}", (call.began, now)
        tracing.record(title, "client", call.traceparent, call.id, times, facts, error)


def _facts(call: ModelCall, result: Result, now: float) -> dict[str, Any]:
    tokens = result.tokens or Tokens()
    return {
        "target_id": call.target.id,
        "model": call.request.model,
        "status": result.status,
        "error": to_builtins(result.error),
        "input_tokens": tokens.input,
        "output_tokens": tokens.output,
        "cached_tokens": tokens.cached,
        "cost": result.cost and round(result.cost, 10),
        "duration_ms": round(max(now - call.began, 0) * 1000, 3),
        "estimated": result.estimated,
        "replayed": result.replayed,
        "diverged": result.diverged,
    }
