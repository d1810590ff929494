"""Scores from shared words and parts of words, in plain Python.

A score is the cosine between TF-IDF vectors of character n-grams, which need no stemmer and no word
segmenter, and forgive a typo. A skill's vector is the square root of the sum of its texts', so that
a word in one example is not drowned by a word in all. That beat a ridge classifier on the same
features, and needs no training.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

from agent_reach_router.placement.intent.sparse import Matrix, Vector
from agent_reach_router.placement.intent.stop_words import STOP_WORDS
from agent_reach_router.placement.intent.threshold import Calibration, Scores, Threshold

# Thai, Lao, Myanmar, Khmer, kana and Han, which put no spaces between words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # accents and Indic vowels, which \w leaves out
_RUNS_AND_WORDS = re.compile(f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[{_MARKS}])+)")
_PAIR_WEIGHT = 0.35
_RUN_WEIGHTS = {1: 0.5, 2: 0.5, 3: 0.2}  # by the n-gram's size
_STOP_WORD_WEIGHT = 0.55
_FULL_WORD = 4  # letters; a shorter word is likely to be a common one, and is worth less
_CALIBRATION = Calibration(
    names_alone={1: 0.08, 3: 0.15, 5: 0.18, 20: 0.295, 150: 0.22},
    many_texts={1: 0.1, 3: 0.1, 5: 0.07, 20: 0.085, 150: 0.07},
)


class Lexical:
    def fit(self, skills: Sequence[Sequence[str]]) -> None:
        texts = [[_features(text) for text in skill] for skill in skills]
        spread = Counter(chain.from_iterable(set().union(*skill) for skill in texts))
        self._rarity = {key: math.log(1 + len(skills) / n) for key, n in spread.items()}
        self._unknown = math.log(2 + len(skills))
        sums = list(map(self._summed, texts))
        self._skills = Matrix(_unit({k: math.sqrt(v) for k, v in each.items()}) for each in sums)
        lengths = [math.hypot(*each.values()) for each in sums]
        self._threshold = Threshold(_CALIBRATION, skills, lengths)

    def scores(self, text: str) -> Scores:
        return self._threshold.judge(self._skills.dot(self._weighed(_features(text))))

    def _summed(self, texts: list[Vector]) -> Vector:
        total: Vector = defaultdict(float)
        for features in texts:
            for feature, weight in self._weighed(features).items():
                total[feature] += weight
        return total

    def _weighed(self, features: Vector) -> Vector:
        """What no skill has counts as rare, so an intent about something else scores low."""
        return _unit({k: v * self._rarity.get(k, self._unknown) for k, v in features.items()})


def _features(text: str) -> Vector:
    features: Vector = defaultdict(float)
    plain = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())
    found = _RUNS_AND_WORDS.findall(plain)
    words = [word for _, word in found if word]
    for word in words:
        grams = [*_grams(f" {word} ", 3, 4)]
        weight = _worth(word) * len(grams) ** -0.5  # a long word is not worth more
        for gram in grams:
            features[gram] += weight
    for first, second in pairwise(words):
        features[f"{first}_{second}"] += _PAIR_WEIGHT
    for run, _ in found:
        for gram in _grams(run, *_RUN_WEIGHTS) if run else ():
            stop_words = sum(each in STOP_WORDS for each in gram)
            features[gram] += _RUN_WEIGHTS[len(gram)] * _STOP_WORD_WEIGHT**stop_words
    return features


def _worth(word: str) -> float:
    if word in STOP_WORDS:
        return _STOP_WORD_WEIGHT
    letters = unicodedata.normalize("NFD", word)  # a Korean syllable has two or three
    return min(len(letters) / _FULL_WORD, 1)


def _grams(text: str, *sizes: int) -> Iterator[str]:
    return (text[at : at + size] for size in sizes for at in range(len(text) - size + 1))


def _unit(vector: Vector) -> Vector:
    length = math.hypot(*vector.values())
    return {feature: weight / length for feature, weight in vector.items()}
