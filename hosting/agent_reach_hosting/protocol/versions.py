"""An agent's versions: their shares of new work, and how each is doing."""

import math
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from agent_reach.protocol.errors import InvalidRequest
from agent_reach.protocol.manifest import Manifest, Version

# The version of instances that name none, so that a first rollout can give them a share.
UNVERSIONED = "none"
MAX_VERSIONS = 20  # in one agent's shares

Percent = Annotated[float, Meta(ge=0, le=100)]
Shares = Annotated[dict[Version, Percent], Meta(max_length=MAX_VERSIONS)]


class VersionShare(Struct):
    version: str
    instances: int  # registered, and not drained
    share: float | None  # as it was set
    effective_share: float | None  # among the live versions; null if shares do not decide


class Traffic(Struct):
    agent_id: str
    shares: dict[str, float]
    versions: list[VersionShare]  # those that are registered or have a share


class PinnedTask(Struct):
    task_id: str  # a root
    state: str
    created_at: datetime


class PinnedSession(Struct):
    session_id: str
    task_id: str  # its latest turn that used the agent
    last_turn_at: datetime


class Performance(Struct):
    """Of a version's finished attempts, among its agent's latest tasks."""

    attempts: int = 0
    success_rate: float | None = None
    median_ms: float | None = None  # of those that succeeded, as is the next
    p95_ms: float | None = None
    # Means over finished tasks, each with all its hops and sub-tasks.
    cost_per_task: float | None = None  # null if a model has no price
    tokens_per_task: float | None = None


class VersionReport(Struct):
    version: str
    performance: Performance
    open_tasks: int  # trees that keep this version
    oldest_open_tasks: list[PinnedTask]
    sessions: int  # that keep it, and have had a turn within a day
    latest_sessions: list[PinnedSession]


class Comparison(Struct):
    agent_id: str
    tasks: int  # the latest, from which each `performance` is drawn
    versions: list[VersionReport]


def version_of(manifest: Manifest[Any]) -> str:
    return manifest.version or UNVERSIONED


def effective_shares(shares: Mapping[str, float], live: Collection[str]) -> dict[str, float]:
    """In percent, for the live versions that have a share. With none, shares do not decide."""
    taking = {version: shares[version] for version in sorted(live) if shares.get(version)}
    total = math.fsum(taking.values())
    return {version: 100 * (share / total) for version, share in taking.items()}


def shares_from(typed: Iterable[tuple[str, str]]) -> dict[str, float]:
    """From versions and percentages as a person has typed them, such as `10`, `10%` or `0,5`."""
    shares = {}
    for version, text in typed:
        if version in shares:
            raise InvalidRequest("invalid_shares", f"version {version!r} is given twice")
        try:
            shares[version] = float(
                text.strip().rstrip("%\N{FULLWIDTH PERCENT SIGN}").replace(",", ".")
            )
            msgspec.convert({version: shares[version]}, Shares)
        except ValueError:
            detail = f"{version!r} = {text!r} is not a version with a percentage from 0 to 100"
            raise InvalidRequest("invalid_shares", detail) from None
    if len(shares) > MAX_VERSIONS:
        raise InvalidRequest("invalid_shares", f"at most {MAX_VERSIONS} versions can have shares")
    return shares
