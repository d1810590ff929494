"""A graph laid out in columns, so that work flows from left to right.

A force layout would move at each refresh. This one depends only on the order of its input. A link
that skips columns gets a place of its own in each, so it never runs behind a box.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple
from unicodedata import east_asian_width

Link = tuple[Hashable, Hashable]
Point = tuple[float, float]

_LEAST_WIDTH, _BOX_HEIGHT = 148, 48
_CELL, _PADDING = 8.5, 16  # a generous width for one character, and the room beside a name
_GAP, _ROW, _MARGIN = 60, 80, 32
_LANE = 10  # between links that join the same two boxes


class Curve(NamedTuple):
    path: str  # for SVG
    label_at: Point


class Layout(NamedTuple):
    width: float
    height: float
    places: dict[Hashable, Point]  # of the middle of each box's left side
    curves: list[Curve]  # one for each link
    box_size: tuple[int, int]


def lay_out(
    nodes: Sequence[Hashable], links: Sequence[Link], name: Callable[[Any], str] = str
) -> Layout:
    """Nodes that have no link go in rows underneath. Every box can hold the longest name."""
    width = max([_LEAST_WIDTH, *(_width_of(name(node)) for node in nodes)])
    ends = {end for link in links for end in link}
    linked = [node for node in nodes if node in ends]
    column_of = _columns(linked, links)

    routes: list[list[Hashable]] = []  # for each link, its stops from left to right
    columns = defaultdict[int, list[Hashable]](list)
    for node in linked:
        columns[column_of[node]].append(node)
    for link in links:
        left, right = sorted(link, key=column_of.__getitem__)
        routes.append([left])
        for column in range(column_of[left] + 1, column_of[right]):
            columns[column].append(stop := object())
            routes[-1].append(stop)
        routes[-1].append(right)
    at = _places(columns, routes, width)

    rows, across = max(map(len, columns.values()), default=0), max(len(columns), 4)
    for index, node in enumerate(node for node in nodes if node not in ends):
        at[node] = _place(index % across, rows + index // across, width)

    curves, twins, drawn = [], Counter(map(frozenset, links)), Counter[Hashable]()
    for link, route in zip(links, routes, strict=True):
        pair = frozenset(link)
        lane = (drawn[pair] - (twins[pair] - 1) / 2) * _LANE
        drawn[pair] += 1
        curves.append(_curve([at[stop] for stop in route], route[0] != link[0], lane, width))
    return Layout(
        max((x for x, _ in at.values()), default=0) + width + _MARGIN,
        max((y for _, y in at.values()), default=0) + _BOX_HEIGHT / 2 + _MARGIN,
        {node: at[node] for node in nodes},
        curves,
        (width, _BOX_HEIGHT),
    )


def _width_of(name: str) -> int:
    cells = sum(2 if east_asian_width(it) in "WF" else 1.3 if it.isupper() else 1 for it in name)
    return round(cells * _CELL) + _PADDING


def _columns(nodes: list[Hashable], links: Iterable[Link]) -> dict[Hashable, int]:
    """Each node stands right of all that lead to it, leaving out the links that close a loop."""
    after = defaultdict[Hashable, list[Hashable]](list)
    for source, to in links:
        after[source].append(to)
    before: dict[Hashable, set[Hashable]] = {node: set() for node in nodes}
    seen: set[Hashable] = set()

    def walk(node: Hashable, trail: set[Hashable]) -> None:
        if node not in seen:
            seen.add(node)
            for to in after[node]:
                if to not in trail:
                    before[to].add(node)
                    walk(to, trail | {to})

    reached = {to for each in after.values() for to in each}
    for node in sorted(nodes, key=reached.__contains__):
        walk(node, {node})
    column_of: dict[Hashable, int] = {}
    for node in TopologicalSorter(before).static_order():
        column_of[node] = max((column_of[each] + 1 for each in before[node]), default=0)
    return column_of


def _places(
    columns: dict[int, list[Hashable]], routes: list[list[Hashable]], width: int
) -> dict[Hashable, Point]:
    """Each stop goes as level with those that lead to it as it can, which spares crossings."""
    before = defaultdict[Hashable, list[Hashable]](list)
    for left, right in (pair for route in routes for pair in pairwise(route)):
        if left != right:
            before[right].append(left)
    row_of: dict[Hashable, float] = {}
    at, rows = {}, max(map(len, columns.values()), default=0)
    for column, stops in sorted(columns.items()):
        wish = {stop: fmean([row_of[each] for each in before[stop]] or [0]) for stop in stops}
        row = -1.0
        for index, stop in enumerate(sorted(stops, key=wish.__getitem__)):
            lowest = rows - len(stops) + index
            row = row_of[stop] = min(max(row + 1, round(wish[stop])), lowest)
            at[stop] = _place(column, row, width)
    return at


def _place(column: int, row: float, width: int) -> Point:
    return _MARGIN + column * (width + _GAP), _MARGIN + _BOX_HEIGHT / 2 + row * _ROW


def _curve(stops: list[Point], is_backward: bool, lane: float, width: int) -> Curve:
    if stops[0] == stops[-1]:
        x, y = stops[0][0] + width / 2 + 4 * lane, stops[0][1] - _BOX_HEIGHT / 2
        return Curve(f"M{x - 14},{y} c-4,-26 32,-26 28,0", (x + 28, y - 12))
    points = [(x + side, y + lane) for x, y in stops for side in (0, width)][1:-1]
    if is_backward:
        points.reverse()
    curves = [
        f"C{(x0 + x1) / 2},{y0} {(x0 + x1) / 2},{y1} {x1},{y1}"
        for (x0, y0), (x1, y1) in pairwise(points)
    ]
    (x0, y0), (x1, y1) = points[:2]
    return Curve(f"M{x0},{y0} {' '.join(curves)}", ((x0 + x1) / 2, (y0 + y1) / 2 + lane))
