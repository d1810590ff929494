"""Scores from shared words and parts of words, in plain Python."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

Vector = dict[str, float]

# Thai, Lao, Myanmar, Khmer, kana and Han, which put no spaces between words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_WORDS = re.compile(f"([{_UNSPACED}]+)|([^\\W_{_UNSPACED}]+)")
_PAIR_WEIGHT = 0.35


class Lexical:
    threshold = 0.16

    def __init__(self) -> None:
        self.fit([])

    def fit(self, skills: Sequence[Sequence[str]]) -> None:
        texts = [[_features(text) for text in skill] for skill in skills]
        spread = Counter(feature for skill in texts for feature in set().union(*skill))
        self._count = len(skills)
        self._rarity = {key: math.log(1 + len(skills) / n) for key, n in spread.items()}
        self._postings: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for number, skill in enumerate(texts):
            total: Vector = defaultdict(float)
            for features in skill:
                for feature, weight in self._weighed(features).items():
                    total[feature] += weight
            for feature, weight in _unit({k: math.sqrt(v) for k, v in total.items()}).items():
                self._postings[feature].append((number, weight))

    def scores(self, text: str) -> list[float]:
        scores = [0.0] * self._count
        for feature, asked in self._weighed(_features(text)).items():
            for number, weight in self._postings.get(feature, ()):
                scores[number] += asked * weight
        return scores

    def _weighed(self, features: Vector) -> Vector:
        unknown = math.log(2 + self._count)
        return _unit({k: v * self._rarity.get(k, unknown) for k, v in features.items()})


def _features(text: str) -> Vector:
    features: Vector = defaultdict(float)
    found = _WORDS.findall(unicodedata.normalize("NFKC", text).casefold().replace("'", ""))
    for run, word in found:
        grams = [*_grams(run, 1, 2, 3)] if run else [*_grams(f" {word} ", 3, 4)]
        for gram in grams:
            features[gram] += 0.5 if run else len(grams) ** -0.6
    for pair in pairwise(word for _, word in found if word):
        features["_".join(pair)] += _PAIR_WEIGHT
    return features


def _grams(text: str, *sizes: int) -> Iterator[str]:
    return (text[at : at + size] for size in sizes for at in range(len(text) - size + 1))


def _unit(vector: Vector) -> Vector:
    length = math.hypot(*vector.values())
    return {feature: weight / length for feature, weight in vector.items()}
