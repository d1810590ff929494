"""The part of an agent's page that compares its versions, and the form for their shares."""

import asyncio
from typing import NamedTuple

from aiohttp import web

from agent_reach.protocol.errors import AgentReachError
from agent_reach_hosting.protocol.versions import (
    MAX_VERSIONS,
    UNVERSIONED,
    Comparison,
    Traffic,
    VersionReport,
    VersionShare,
    shares_from,
)
from agent_reach_registry.console.page_request import PageRequest
from agent_reach_registry.registry import Registry

_ROUTER_TIMEOUT_SEC = 2
_LINKS = 5
_FIELD = "share:"


class Versions(NamedTuple):
    traffic: Traffic
    rows: list[tuple[VersionShare, VersionReport | None]]
    tasks: int | None  # that the figures are from; None if no router has answered


async def side_by_side(page_request: PageRequest, traffic: Traffic) -> Versions | None:
    """None for an agent that has no versions. Shares can be set while no router answers."""
    if not traffic.shares and all(each.version == UNVERSIONED for each in traffic.versions):
        return None
    try:
        async with asyncio.timeout(_ROUTER_TIMEOUT_SEC):
            found = await page_request.get(Comparison, "versions", traffic.agent_id, limit=_LINKS)
    except (AgentReachError, TimeoutError, ValueError):
        found = None
    reports = {each.version: each for each in found.versions} if found else {}
    shown = sorted(traffic.versions, key=lambda each: each.share is None)[:MAX_VERSIONS]
    rows = [(each, reports.get(each.version)) for each in traffic.versions if each in shown]
    return Versions(traffic, rows, found.tasks if found else None)


async def share(registry: Registry, page_request: PageRequest) -> web.Response:
    form, agent_id = page_request.form, page_request.subject
    if "clear" in form:
        await registry.share(agent_id, None, page_request.actor)
        return page_request.go_back("unshare")
    shares = shares_from(
        (name.removeprefix(_FIELD), text)
        for name, text in form.items()
        if name.startswith(_FIELD) and text.strip()
    )
    await registry.share(agent_id, shares, page_request.actor)
    return page_request.go_back("share")
