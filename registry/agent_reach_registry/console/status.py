"""Is anything wrong? The registry knows of the agents, and any router of all the rest.

Nothing is called well on no evidence: what cannot be learnt is said, beside what can.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from agent_reach.net.remote import Remote
from agent_reach.protocol.errors import AgentReachError
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.access import OPERATOR, bearer_token
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.protocol.overview import FAILURES, Minute, Queue, Summary, TargetStatus
from agent_reach_hosting.protocol.snapshot import LastError, ProbeReport, address_of
from agent_reach_hosting.protocol.spending import BudgetStatus
from agent_reach_hosting.protocol.status import Cause, Status, Trouble
from agent_reach_hosting.routes import Route
from agent_reach_registry.console.formats import brief, counted, roughly
from agent_reach_registry.console.page_request import PageRequest, address
from agent_reach_registry.listing import AILMENTS, FleetView, Replica
from agent_reach_registry.registry import Registry

_ROUTER_TIMEOUT_SEC = 3
_DETAIL_TIMEOUT_SEC = 1
_MAX_CAUSES = 5
_LATELY_MINUTES, _FAILING_SHARE, _FAILING_AT_LEAST = 5, 0.25, 3
_TARGET_ERROR_KEPT_SEC = 86400
_NO_REPORT = "No router has said lately which agents it can reach."
_OF_AGENTS = {
    "lost": "lost",
    "unreachable": "unreachable",
    "not_connected": "not connected",
    "down": "down",
    "failing": "failing",
    "late": "late with heartbeats",
}
_UNSERVED = {
    "no_agent": "no agent fits",
    "agent_away": "its agent has left or is drained",
    "agent_unreachable": "no agent for it answers",
    "skill_failing": "it is failing on every instance",
    "settings_incomplete": "server.yaml has lost the identity that asked",
}


class StatusApi:
    def __init__(self, registry: Registry, router: Remote) -> None:
        self._registry, self._router = registry, router

    def routes(self) -> list[Route]:
        return [Route("GET", "/v1/status", OPERATOR, self.read, "Say whether anything is wrong")]

    async def read(self, exchange: Exchange) -> Status:
        in_their_name = PageRequest(exchange, self._router)
        in_their_name.token = bearer_token(exchange.request)
        summary = await ask_router(in_their_name)
        fleet = FleetView(self._registry)
        return judge(fleet, summary, await error_details(in_their_name, fleet), time.time())


async def ask_router(page_request: PageRequest) -> Summary | str:
    """Its summary, or why there is none."""
    try:
        async with asyncio.timeout(_ROUTER_TIMEOUT_SEC):
            return await page_request.get(Summary, "summary")
    except TimeoutError:
        why = f"no answer within {_ROUTER_TIMEOUT_SEC} seconds"
    except AgentReachError as error:
        why = brief(error.detail)
    except ValueError:
        why = "the reply is not a router's"
    return f"No router has told of queues, targets, holds or budgets: {why.rstrip('.')}."


async def error_detail(
    page_request: PageRequest, agent_id: str, last: LastError | None
) -> str | None:
    """Of an agent's last error. Only the task has it, so that it goes when the task is erased."""
    if not last or not last.task_id:
        return None
    try:
        async with asyncio.timeout(_DETAIL_TIMEOUT_SEC):
            task = await page_request.get(TaskRecord, "tasks", last.task_id)
    except (AgentReachError, TimeoutError, ValueError):
        return None
    errors = (each.error for each in reversed(task.attempts) if each.agent_id == agent_id)
    return next((it.detail for it in errors if it and it.code.startswith(last.code)), None)


async def error_details(page_request: PageRequest, fleet: FleetView) -> dict[str, str | None]:
    """Of the failing agents that the status names, by their ids."""
    failing = sorted(each for each in fleet.agents if fleet.state_of(each) == "failing")
    errors = {
        agent_id: next(it.last_error for it in fleet.agents[agent_id] if it.state == "failing")
        for agent_id in failing[:_MAX_CAUSES]
    }
    details = await asyncio.gather(*(error_detail(page_request, *each) for each in errors.items()))
    return dict(zip(errors, details, strict=True))


def judge(
    fleet: FleetView, summary: Summary | str, details: Mapping[str, str | None], now: float
) -> Status:
    troubles, minutes = [*_of_agents(fleet, details, now)], []
    unknown = [_NO_REPORT] if any(fleet.agents.values()) and not fleet.is_reach_known else []
    if isinstance(summary, str):
        unknown = [summary]
    else:
        troubles += filter(None, _of_routers(summary, now))
        minutes = summary.minutes
    return Status(
        "trouble" if troubles else "unknown" if unknown else "well", troubles, unknown, minutes
    )


def _of_agents(
    fleet: FleetView, details: Mapping[str, str | None], now: float
) -> Iterator[Trouble]:
    ailing = defaultdict[str, list[str]](list)
    for agent_id in fleet.agents:
        ailing[fleet.state_of(agent_id)].append(agent_id)
    for state in filter(ailing.get, AILMENTS):
        causes = [
            Cause(
                each,
                _ailment(fleet, each, state, now) + _then(details.get(each)),
                address("agents", each),
            )
            for each in sorted(ailing[state])[:_MAX_CAUSES]
        ]
        count, page = len(ailing[state]), address(state="gone" if state == "lost" else state)
        yield Trouble(state, count, f"{counted(count, 'agent')} {_OF_AGENTS[state]}", page, causes)


def _then(detail: str | None) -> str:
    return f": {brief(detail, 160)}" if detail else ""


def _ailment(fleet: FleetView, agent_id: str, state: str, now: float) -> str:
    if not (replicas := fleet.agents[agent_id]):
        last = fleet.departures[agent_id][0]
        return f"last heard {roughly(now - last.heard_at)} ago: {last.why}"
    ill = [each for each in replicas if each.state == state]
    share = f"{len(ill):,} of {len(replicas):,} replicas: " if len(replicas) > 1 else ""
    return share + ailment(ill[0], now)


def ailment(replica: Replica, now: float) -> str:
    """In one line. Of a replica that is well, its last error if it has had one."""
    lease, why, error = replica.lease, replica.unreachable, replica.last_error
    if replica.state == "unreachable" and why:
        who = "" if why.routers == why.of_routers else f"{why.routers} of {why.of_routers} "
        where = brief(address_of(replica.instance.manifest.runtime), 120)
        return f"{who}routers cannot dial {where}: {brief(why.detail, 160)}"
    if replica.state == "not_connected":
        return "it sends heartbeats, but has no link to any router"
    if replica.state == "late":
        if lease is None:
            return "its heartbeats are overdue, or the peer registry that gets them does not answer"
        if lease.is_restored:
            return "no heartbeat has come since the registry started"
        return "its heartbeats have stopped"
    if replica.state == "down" and lease and isinstance(lease.report, ProbeReport):
        return brief(lease.report.fault, 160)
    if error:
        return (
            f"its last error was {brief(error.code, 60)}, {roughly(now - error.at.timestamp())} ago"
        )
    return "its attempts fail" if replica.state == "failing" else ""


def _of_routers(summary: Summary, now: float) -> Iterator[Trouble | None]:
    yield _unserved([each for each in summary.queues if each.reason in _UNSERVED and each.tasks])
    yield _failures(summary.minutes[-_LATELY_MINUTES:])
    targets = [_target(each) for each in summary.targets if _is_current(each, now)]
    yield _listed("failing_targets", "target", "failing", "calls#targets", targets)
    holds = [
        Cause(
            its_id := each.task_id or each.call_id or "",
            f"expires in {roughly(each.expires_at.timestamp() - now)}",
            address("tasks" if each.task_id else "calls", its_id),
        )
        for each in summary.expiring
    ]
    yield _listed("expiring_holds", "hold", "near expiry", "inbox", holds, summary.more_expiring)
    budgets = [_budget(each) for each in summary.budgets if _is_spent(each)]
    yield _listed("spent_budgets", "budget", "spent", "usage#budgets", budgets)
    if count := summary.dead_letters:
        page = address("inbox", queue="dead_letters")
        yield Trouble("dead_letters", count, f"{counted(count, 'dead letter')} to settle", page)


def _listed(
    kind: str, noun: str, how: str, page: str, causes: list[Cause], unlisted: int = 0
) -> Trouble | None:
    count = len(causes) + unlisted
    summary = f"{counted(count, noun)} {how}"
    return Trouble(kind, count, summary, page, causes[:_MAX_CAUSES]) if causes else None


def _unserved(queues: Sequence[Queue]) -> Trouble | None:
    page = address("tasks", state="queued")
    causes = [
        Cause(
            brief(each.wanted, 80) or "an intent",
            f"{counted(each.tasks, 'task')} waiting: {_why_unserved(each)}",
            page,
        )
        for each in queues
    ]
    return _listed("unserved", "skill", "with work that cannot go on", page, causes)


def _why_unserved(queue: Queue) -> str:
    why, error = _UNSERVED[queue.reason], queue.last_error
    if queue.reason != "skill_failing" or error is None:
        return why
    if error.code == "call_failed":
        why = "its agents answer, but their calls to a target fail"
    return why + _then(error.detail or error.code)


def _failures(minutes: Sequence[Minute]) -> Trouble | None:
    """Tasks that fit no agent end at once, so they show nowhere else."""
    failed, ended = sum(each.failed for each in minutes), sum(each.ended for each in minutes)
    if failed < max(_FAILING_AT_LEAST, _FAILING_SHARE * ended):
        return None
    summary = f"{failed:,} of {counted(ended, 'task')} failed within {_LATELY_MINUTES} minutes"
    return Trouble("failing_tasks", failed, summary, address("tasks", state=FAILURES))


def _is_current(target: TargetStatus, now: float) -> bool:
    """A target that nobody calls any more would be failing for ever."""
    at = target.last_error_at
    is_recent = at is not None and now - at.timestamp() < _TARGET_ERROR_KEPT_SEC
    return target.enabled and (target.breaker == "open" or is_recent)


def _target(target: TargetStatus) -> Cause:
    error = target.last_error
    detail = brief(error.detail or error.code, 160) if error else "its breaker is open"
    return Cause(target.target_id, detail, address("calls", target_id=target.target_id))


def _is_spent(budget: BudgetStatus) -> bool:
    pairs = (budget.spent_cost, budget.cost), (budget.spent_tokens, budget.tokens)
    return any(limit is not None and spent >= limit for spent, limit in pairs)


def _budget(budget: BudgetStatus) -> Cause:
    detail = f"its model calls are refused for the rest of this {budget.per}"
    return Cause(budget.identity_id, detail, "usage#budgets")
