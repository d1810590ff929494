"""The map of which skills and flows pass work to which, and call which targets."""

import math
from collections import Counter
from typing import Literal, NamedTuple

from aiohttp import web

from agent_reach_hosting.protocol.overview import Edge, EdgeKind, TrafficMap
from agent_reach_registry.console.layout import lay_out
from agent_reach_registry.console.page_request import PageRequest

NodeKind = Literal["skill", "flow", "target"]

_MAX_DRAWN = 60  # links, and boxes that have none
_MAX_LISTED = 200
# What each kind of edge joins, and the page's word for it.
_KINDS: dict[EdgeKind, tuple[NodeKind, NodeKind, str]] = {
    "handoff": ("skill", "skill", "handoff"),
    "delegation": ("skill", "skill", "sub-task"),
    "call": ("skill", "target", "call"),
    "run": ("skill", "flow", "sub-task"),
    "step": ("flow", "skill", "step"),
    "step_call": ("flow", "target", "call"),
}


class Node(NamedTuple):
    kind: NodeKind
    name: str


class Link(NamedTuple):
    source: Node
    to: Node
    word: str
    times: int
    failed: int


async def show_map(page_request: PageRequest) -> web.Response:
    traffic = await page_request.get(TrafficMap, "map")
    links = (_link(edge) for edge in traffic.edges if edge.kind in _KINDS)
    busiest = sorted(links, key=lambda link: -link.times)
    uses = Counter({Node("skill", name): count for name, count in traffic.skills.items()})
    uses.update({Node("flow", name): count for name, count in traffic.flows.items()})
    nodes = {node for node, _ in uses.most_common(_MAX_DRAWN)}
    for link in busiest:
        if link.to.kind == "target":
            uses[link.to] += link.times
    # In the order of names and not of counts, so that the drawing holds still under traffic.
    drawn = sorted(busiest[:_MAX_DRAWN])
    ends = [(link.source, link.to) for link in drawn]
    firsts = {Node("skill", name) for name in traffic.first_skills}  # a loop is drawn from these
    in_order = sorted(nodes.union(*ends), key=lambda node: (node not in firsts, node))
    return page_request.render(
        "map.html",
        traffic=traffic,
        links=busiest[:_MAX_LISTED],
        arrows=[(link, 1 + 2 * math.sqrt(link.times / busiest[0].times)) for link in drawn],
        uses=uses,
        layout=lay_out(in_order, ends, lambda node: node.name),
    )


def _link(edge: Edge) -> Link:
    source, to, word = _KINDS[edge.kind]
    return Link(Node(source, edge.source), Node(to, edge.to), word, edge.count, edge.failed)
