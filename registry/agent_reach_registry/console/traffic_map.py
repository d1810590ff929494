"""The map of traffic, laid out in columns so that work flows from left to right.

A force layout would move at each refresh. This one depends only on which edges exist. An edge that
skips columns gets a place of its own in each, so it never runs behind a box.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import Literal, NamedTuple

from aiohttp import web

from agent_reach.protocol.overview import Edge, TrafficMap
from agent_reach_registry.console.visit import Visit

_MAX_DRAWN = 60  # edges, and skills that have none
_MAX_LISTED = 200
_BOX_WIDTH, _BOX_HEIGHT = 148, 48
_COLUMN, _ROW, _MARGIN = 208, 80, 32
_LANE = 10  # between edges that join the same two boxes


class Node(NamedTuple):
    kind: Literal["skill", "target"]
    name: str


class Box(NamedTuple):
    node: Node
    x: float
    y: float  # of its middle
    uses: int


class Arrow(NamedTuple):
    edge: Edge
    path: str
    width: float
    label_at: tuple[float, float]


class Drawing(NamedTuple):
    width: float
    height: float
    boxes: list[Box]
    arrows: list[Arrow]
    box_size: tuple[int, int] = (_BOX_WIDTH, _BOX_HEIGHT)


async def show_map(visit: Visit) -> web.Response:
    traffic = await visit.get(TrafficMap, "map")
    busiest = sorted(traffic.edges, key=lambda edge: -edge.count)
    return visit.render(
        "map.html",
        traffic=traffic,
        edges=busiest[:_MAX_LISTED],
        drawing=draw(traffic.skills, busiest[:_MAX_DRAWN]),
    )


def draw(skills: dict[str, int], edges: Sequence[Edge]) -> Drawing:
    edges = sorted(edges, key=lambda edge: (*_ends(edge), edge.kind))
    busiest = sorted(skills, key=lambda name: -skills[name])[:_MAX_DRAWN]
    linked = {end for edge in edges for end in _ends(edge)}
    alone = sorted({Node("skill", name) for name in busiest} - linked)
    column_of = _columns(linked, map(_ends, edges))

    routes: list[list[Hashable]] = []  # for each edge, its stops from left to right
    columns = defaultdict[int, list[Hashable]](list)
    for node in sorted(linked):
        columns[column_of[node]].append(node)
    for number, edge in enumerate(edges):
        left, right = sorted(_ends(edge), key=column_of.__getitem__)
        between = [(number, column) for column in range(column_of[left] + 1, column_of[right])]
        for stop in between:
            columns[stop[1]].append(stop)
        routes.append([left, *between, right])
    at = _places(columns, routes)

    rows, across = max(map(len, columns.values()), default=0), max(len(columns), 4)
    for index, node in enumerate(alone):
        at[node] = _place(index % across, rows + index // across)
    uses = {Node("skill", name): count for name, count in skills.items()}
    for edge in edges:
        if (to := _ends(edge)[1]).kind == "target":
            uses[to] = uses.get(to, 0) + edge.count

    arrows, most = [], max((edge.count for edge in edges), default=1)
    for number, (edge, route) in enumerate(zip(edges, routes, strict=True)):
        twins = [other for other, each in enumerate(edges) if {*_ends(each)} == {*_ends(edge)}]
        lane = (twins.index(number) - (len(twins) - 1) / 2) * _LANE
        path, label_at = _path([at[stop] for stop in route], route[0] != _ends(edge)[0], lane)
        arrows.append(Arrow(edge, path, round(1 + 2 * math.sqrt(edge.count / most), 1), label_at))
    return Drawing(
        max((x for x, _ in at.values()), default=0) + _BOX_WIDTH + _MARGIN,
        max((y for _, y in at.values()), default=0) + _BOX_HEIGHT / 2 + _MARGIN,
        [Box(node, *at[node], uses.get(node, 0)) for node in [*sorted(linked), *alone]],
        arrows,
    )


def _ends(edge: Edge) -> tuple[Node, Node]:
    return Node("skill", edge.skill_id), Node("target" if edge.kind == "call" else "skill", edge.to)


def _columns(nodes: set[Node], links: Iterable[tuple[Node, Node]]) -> dict[Node, int]:
    """Each node stands right of all that lead to it, leaving out the links that close a loop."""
    after = defaultdict[Node, list[Node]](list)
    for source, to in links:
        after[source].append(to)
    before: dict[Node, set[Node]] = {node: set() for node in nodes}
    seen: set[Node] = set()

    def walk(node: Node, trail: set[Node]) -> None:
        if node not in seen:
            seen.add(node)
            for to in after[node]:
                if to not in trail:
                    before[to].add(node)
                    walk(to, trail | {to})

    reached = {to for each in after.values() for to in each}
    for node in sorted(nodes, key=lambda each: (each in reached, each)):
        walk(node, {node})
    column_of: dict[Node, int] = {}
    for node in TopologicalSorter(before).static_order():
        column_of[node] = max((column_of[each] + 1 for each in before[node]), default=0)
    return column_of


def _places(
    columns: dict[int, list[Hashable]], routes: list[list[Hashable]]
) -> dict[Hashable, tuple[float, float]]:
    """Each stop goes as level with those that lead to it as it can, which spares crossings."""
    before = defaultdict[Hashable, list[Hashable]](list)
    for left, right in (pair for route in routes for pair in pairwise(route)):
        if left != right:
            before[right].append(left)
    row_of: dict[Hashable, float] = {}
    at = {}
    for column, stops in sorted(columns.items()):
        wish = {stop: fmean([row_of[each] for each in before[stop]] or [0]) for stop in stops}
        row = -1.0
        for index, stop in enumerate(sorted(stops, key=wish.__getitem__)):
            lowest = max(map(len, columns.values())) - len(stops) + index
            row = row_of[stop] = min(max(row + 1, round(wish[stop])), lowest)
            at[stop] = _place(column, row)
    return at


def _place(column: int, row: float) -> tuple[float, float]:
    return _MARGIN + column * _COLUMN, _MARGIN + _BOX_HEIGHT / 2 + row * _ROW


def _path(
    stops: list[tuple[float, float]], is_backward: bool, lane: float
) -> tuple[str, tuple[float, float]]:
    """An SVG path through the stops, and where its label goes."""
    if stops[0] == stops[-1]:
        x, y = stops[0][0] + _BOX_WIDTH / 2 + 4 * lane, stops[0][1] - _BOX_HEIGHT / 2
        return f"M{x - 14},{y} c-4,-26 32,-26 28,0", (x + 28, y - 12)
    points = [(x + side, y + lane) for x, y in stops for side in (0, _BOX_WIDTH)][1:-1]
    if is_backward:
        points.reverse()
    curves = [
        f"C{(x0 + x1) / 2},{y0} {(x0 + x1) / 2},{y1} {x1},{y1}"
        for (x0, y0), (x1, y1) in pairwise(points)
    ]
    (x0, y0), (x1, y1) = points[:2]
    return f"M{x0},{y0} {' '.join(curves)}", ((x0 + x1) / 2, (y0 + y1) / 2 + lane)
