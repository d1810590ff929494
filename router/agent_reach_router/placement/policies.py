"""Policies: functions from a task and its candidates to those that may run it, best first.

A policy sees only offers that have passed schema, zone and permission, so it can narrow and reorder
but never widen. One function serves as both filter and ranker; two kinds would double the public
interface and add nothing.
"""

import difflib
import hashlib
import inspect
import math
import pkgutil
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from importlib.metadata import entry_points
from typing import NamedTuple

from agent_reach.protocol.errors import AgentReachError, invalid_field
from agent_reach.protocol.tasks import Candidate, Task
from agent_reach_hosting import log
from agent_reach_hosting.protocol.snapshot import Score
from agent_reach_hosting.settings import Settings
from agent_reach_router.placement.member import Offer

Policy = Callable[[Task, list[Candidate]], Iterable[Candidate]]

# Health alone would not do: an idle instance that fails every hop still scores 0.6.
_HEALTHY = Score(health=0.5, success_rate=0.7)


class PolicyFailed(AgentReachError):
    def __init__(self, name: str, why: str) -> None:
        super().__init__("policy_failed", f"the policy {name!r} {why}")


class Preference(NamedTuple):
    """What a task with a policy or an affinity key wants, beyond a healthy instance."""

    task: Task  # as it stands at this hop
    reference: str | None  # of its policy; None if this router has no such policy

    def order(self, offers: list[Offer]) -> list[Offer]:
        """Takes offers by health, and gives those that are wanted, best first."""
        if (key := self.task.affinity_key) is not None:
            offers = sorted(offers, key=lambda offer: _rendezvous_weight(key, offer), reverse=True)
        candidates, name = [offer.candidate for offer in offers], self.task.policy
        given = dict(zip(map(id, candidates), offers, strict=True))
        policy = _load(name, self.reference)
        try:
            chosen = list(policy(self.task, candidates))
        except (Exception, SystemExit) as error:
            log.error("policy_failed", error, policy=name, task_id=self.task.task_id)
            raise PolicyFailed(name, f"raised {type(error).__name__}: {error!s:.500}") from None
        try:
            return [given[id(candidate)] for candidate in chosen]
        except KeyError:
            raise PolicyFailed(name, "returned something that it was not given") from None


def health(task: Task, candidates: list[Candidate]) -> list[Candidate]:
    return candidates


def cheapest(task: Task, candidates: list[Candidate]) -> list[Candidate]:
    """Among the healthy, if there are any. A skill that names no cost comes last."""

    def cost(candidate: Candidate) -> float:
        declared: float | None = candidate.skill["cost"]
        return math.inf if declared is None else declared

    healthy = [c for c in candidates if _is_healthy(c.health_score, c.history_success_rate)]
    return sorted(healthy, key=cost) or candidates


def references(settings: Settings) -> dict[str, str]:
    """Where to find each policy, by name."""
    built_in = {each.__name__: f"{__name__}:{each.__name__}" for each in (health, cheapest)}
    return _installed() | settings.router.policies | built_in


def check_name(name: str, settings: Settings) -> None:
    if name not in (known := references(settings)):
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        detail = f"there is no policy {name!r}; the nearest is {nearest!r}"
        raise invalid_field("/policy", detail, "unknown_policy")


def load_named(settings: Settings) -> None:
    """So that a mistake in server.yaml stops the start, and not some later task."""
    for name, reference in settings.router.policies.items():
        _load(name, reference)


@cache
def _installed() -> dict[str, str]:
    found = entry_points(group="agent_reach.policies")
    return {each.name: f"{each.module}:{each.attr or ''}" for each in found}


@lru_cache(maxsize=256)
def _load(name: str, reference: str | None) -> Policy:
    if reference is None:
        raise PolicyFailed(name, "is not known to this router")
    try:
        policy: Policy = pkgutil.resolve_name(reference)
    except (Exception, SystemExit) as error:
        why = f"cannot be imported from {reference}: {type(error).__name__}: {error}"
        raise PolicyFailed(name, why) from None
    if not callable(policy) or inspect.iscoroutinefunction(policy):
        raise PolicyFailed(name, f"must be a plain function, and {reference} is not one")
    return policy


def _rendezvous_weight(key: str, offer: Offer) -> tuple[bool, bytes, str]:
    """Rendezvous hashing: all routers agree, and only a leaver's keys move."""
    weight = hashlib.blake2b(f"{offer.instance_id} {key}".encode(), digest_size=8).digest()
    return _is_healthy(*offer.member.score), weight, offer.skill.skill_id


def _is_healthy(score: float, success_rate: float) -> bool:
    return score >= _HEALTHY.health and success_rate >= _HEALTHY.success_rate
