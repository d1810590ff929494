"""Dot products of one sparse vector with many, without numpy.

An inverted index does, until a feature is in hundreds of the vectors and Python must loop over
them. Such a column is packed into one big integer, with a 32-bit lane for each vector, so that one
multiplication and one addition serve them all.
"""

import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable

Vector = dict[str, float]

# Weights are fixed-point. A product of unit vectors is at most _ONE squared, which fits a lane.
_ONE = 2**15
_LANE_BYTES = array("I").itemsize
# A column is packed if one vector in this many has it.
_DENSE = 32


class Matrix:
    """All vectors have a length of at most 1, and no negative weight."""

    def __init__(self, rows: Iterable[Vector]) -> None:
        columns: dict[str, dict[int, int]] = defaultdict(dict)
        self._count = 0
        for row in rows:
            for feature, weight in row.items():
                columns[feature][self._count] = int(weight * _ONE)
            self._count += 1
        dense = [key for key, column in columns.items() if len(column) * _DENSE > self._count]
        self._packed = {key: self._pack(columns.pop(key)) for key in dense}
        self._sparse = dict(columns)

    def dot(self, vector: Vector) -> list[float]:
        asked = {feature: int(weight * _ONE) for feature, weight in vector.items()}
        packed = sum(asked[key] * self._packed[key] for key in asked.keys() & self._packed.keys())
        sums = array("I", packed.to_bytes(self._count * _LANE_BYTES, sys.byteorder)).tolist()
        for key in asked.keys() & self._sparse.keys():
            for number, weight in self._sparse[key].items():
                sums[number] += asked[key] * weight
        return [each / _ONE**2 for each in sums]

    def _pack(self, column: dict[int, int]) -> int:
        lanes = array("I", bytes(self._count * _LANE_BYTES))
        for number, weight in column.items():
            lanes[number] = weight
        return int.from_bytes(lanes, sys.byteorder)
