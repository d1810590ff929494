"""The map of which skills hand off to which, and call which targets."""

import math
from collections import Counter
from typing import Literal, NamedTuple

from aiohttp import web

from agent_reach.protocol.overview import Edge, TrafficMap
from agent_reach_registry.console.layout import lay_out
from agent_reach_registry.console.visit import Visit

_MAX_DRAWN = 60  # edges, and skills that have none
_MAX_LISTED = 200


class Node(NamedTuple):
    kind: Literal["skill", "target"]
    name: str


async def show_map(visit: Visit) -> web.Response:
    traffic = await visit.get(TrafficMap, "map")
    busiest = sorted(traffic.edges, key=lambda edge: -edge.count)
    uses = Counter({Node("skill", name): count for name, count in traffic.skills.items()})
    nodes = {node for node, _ in uses.most_common(_MAX_DRAWN)}
    for edge in traffic.edges:
        if edge.kind == "call":
            uses[Node("target", edge.to)] += edge.count
    # In the order of names and not of counts, so that the drawing holds still under traffic.
    drawn = sorted(busiest[:_MAX_DRAWN], key=lambda edge: (*_ends(edge), edge.kind))
    links = list(map(_ends, drawn))
    firsts = {Node("skill", name) for name in traffic.first_skills}  # a loop is drawn from these
    in_order = sorted(nodes.union(*links), key=lambda node: (node not in firsts, node))
    return visit.render(
        "map.html",
        traffic=traffic,
        edges=busiest[:_MAX_LISTED],
        arrows=[(edge, 1 + 2 * math.sqrt(edge.count / busiest[0].count)) for edge in drawn],
        uses=uses,
        layout=lay_out(in_order, links),
    )


def _ends(edge: Edge) -> tuple[Node, Node]:
    return Node("skill", edge.skill_id), Node("target" if edge.kind == "call" else "skill", edge.to)
