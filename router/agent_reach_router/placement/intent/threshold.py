"""The default threshold: what the best skill must score, for its score not to be chance.

A curve over the fleet's size fits only the data that it was drawn on, so the fleet supplies two
more terms. Its cohesion: a skill whose texts are alike gives high scores to its own intents, and
to their near misses too. And the background: what the intent scores with the other skills comes of
a shared language or field, and says nothing for the best (speaker verification's T-norm).

Scoring each skill's examples against the others, to take a quantile, lost: five skills are too few
for that, and many are one another's near misses.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

_COHESION_WEIGHT = 0.3
_BACKGROUND_WEIGHT = 0.5
_HALFWAY_TEXTS = 5  # beside its names, for a skill to lie halfway between the two curves
_LEAST_OTHERS = 4  # fewer skills are little evidence of a background, so zeros make up the number


class Scores(NamedTuple):
    values: list[float]  # one for each skill, from 0 to 1
    threshold: float  # the default, for this intent


class Calibration(NamedTuple):
    """A matcher's base thresholds by the number of skills, drawn with `benchmarks.intent`.

    Up to 20 skills the best score by chance rises. After that the curves ease: a large fleet has a
    skill for most near misses, so fewer of them are strays.
    """

    names_alone: Mapping[int, float]
    many_texts: Mapping[int, float]


class Threshold:
    def __init__(
        self, calibration: Calibration, skills: Sequence[Sequence[str]], lengths: Sequence[float]
    ) -> None:
        """`lengths` has, for each skill, the length of the sum of its texts' unit vectors."""
        # Skills that say the same under other names are one, and no background to each other.
        first: dict[tuple[str, ...], int] = {}
        self._original = [first.setdefault(tuple(s[1:] or s), n) for n, s in enumerate(skills)]
        self._distinct = list(first.values())
        bare, full = (_interpolate(curve, len(first)) for curve in calibration)
        self._floors = [
            _floor(bare, full, len(skill), length)
            for skill, length in zip(skills, lengths, strict=True)
        ]

    def judge(self, scores: list[float]) -> Scores:
        best = scores.index(max(scores))
        others = sum(map(scores.__getitem__, self._distinct)) - scores[self._original[best]]
        background = others / max(len(self._distinct) - 1, _LEAST_OTHERS)
        return Scores(scores, self._floors[best] + _BACKGROUND_WEIGHT * background)


def _floor(bare: float, full: float, texts: int, length: float) -> float:
    """A skill's threshold where there is no background."""
    if texts == 1:
        return bare
    cohesion = (length**2 - texts) / (texts * (texts - 1))  # the mean cosine of two of its texts
    evidence = (texts - 1) / (texts - 1 + _HALFWAY_TEXTS)
    return (1 - evidence) * bare + evidence * (full + _COHESION_WEIGHT * cohesion)


def _interpolate(points: Mapping[int, float], size: int) -> float:
    """On a logarithmic scale, and level after the last point."""
    for low, high in pairwise(points):
        if size <= high:
            return points[low] + (points[high] - points[low]) * math.log(size / low, high / low)
    return points[max(points)]
