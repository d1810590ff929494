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

# Thai, Lao, Myanmar, Khmer, kana and Han, which put no spaces between words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # accents and Indic vowels, which \w leaves out
_RUNS_AND_WORDS = re.compile(f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[{_MARKS}])+)")
_PAIR_WEIGHT = 0.35
_RUN_WEIGHTS = {1: 0.5, 2: 0.5, 3: 0.2}  # by the n-gram's size
# A large fleet shows which words say little. A small one cannot, so the commonest are listed.
_FILLER_WEIGHT = 0.5
_FILLERS = frozenset(
    """a an the this that these those some any it its i im me my we our you your to of in on at for
    from with by as into about and or but if so is are am was were be been do does did have has had
    can could will would should please want need like what whats there
    的 了 是 在 我 你 请 帮 把 给 吗 呢 吧 这 那 个 一 下 和 有 要 想""".split()  # noqa: SIM905
)


class Lexical:
    def fit(self, skills: Sequence[Sequence[str]]) -> None:
        texts = [[_features(text) for text in skill] for skill in skills]
        spread = Counter(chain.from_iterable(set().union(*skill) for skill in texts))
        self._rarity = {key: math.log(1 + len(skills) / n) for key, n in spread.items()}
        self._unknown = math.log(2 + len(skills))
        self._skills = Matrix(map(self._summed, texts))
        self.threshold = min(0.09 + 0.016 * math.log(len(skills)), 0.2)

    def scores(self, text: str) -> list[float]:
        return self._skills.dot(self._weighed(_features(text)))

    def _summed(self, texts: list[Vector]) -> Vector:
        total: Vector = defaultdict(float)
        for features in texts:
            for feature, weight in self._weighed(features).items():
                total[feature] += weight
        return _unit({feature: math.sqrt(weight) for feature, weight in total.items()})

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
        weight = _worth(word) * len(grams) ** -0.6  # a long word is not worth more
        for gram in grams:
            features[gram] += weight
    for first, second in pairwise(words):
        features[f"{first}_{second}"] += _PAIR_WEIGHT * max(_worth(first), _worth(second))
    for run, _ in found:
        for gram in _grams(run, *_RUN_WEIGHTS) if run else ():
            features[gram] += _RUN_WEIGHTS[len(gram)] * math.prod(map(_worth, gram))
    return features


def _worth(word: str) -> float:
    return _FILLER_WEIGHT if word in _FILLERS else 1


def _grams(text: str, *sizes: int) -> Iterator[str]:
    return (text[at : at + size] for size in sizes for at in range(len(text) - size + 1))


def _unit(vector: Vector) -> Vector:
    length = math.hypot(*vector.values())
    return {feature: weight / length for feature, weight in vector.items()}
