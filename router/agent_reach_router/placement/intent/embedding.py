"""Scores from a sentence-embedding model, a classifier on top of it, and shared words.

A skill's mean vector says well whether an intent is near it, but not which of two neighbours is
meant. A classifier trained on the whole fleet does, but must be trained again whenever a skill
comes or goes. So each intent gets its own: kernel ridge regression on the texts of its few nearest
skills is one small linear system, whether there are two skills or a thousand, and is as accurate.

Products use `vecdot`: with `@`, BLAS starts threads that spin on the router's other cores.
"""

import math
from collections.abc import Sequence

import numpy as np

from agent_reach_router.placement.intent.encoder import Encoder, Vectors
from agent_reach_router.placement.intent.lexical import Lexical
from agent_reach_router.placement.intent.threshold import Calibration, Scores, Threshold

_SHORTLIST = 5
_TEXTS_PER_SKILL = 24  # of a shortlisted skill, the nearest to the intent
_SHARPNESS = 2
_RIDGE = 0.1
# Words keep names and codes apart that the model has never seen.
_MEANING, _CLASSIFIER, _WORDS = 0.3, 0.4, 0.3
_WORDS_ALONE = 1.5  # brings their scores to the same scale, for a threshold that the user sets
_CALIBRATION = Calibration(
    names_alone={1: 0.12, 3: 0.145, 5: 0.155, 20: 0.245, 150: 0.205},
    many_texts={1: 0.16, 3: 0.195, 5: 0.185, 20: 0.25, 150: 0.17},
)


class Embedding:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._lexical = Lexical()
        self._known: dict[str, Vectors] = {}  # by text, so that a change costs only what is new
        self._skills: list[Vectors] = []

    def fit(self, skills: Sequence[Sequence[str]]) -> None:
        known, encode = self._known, self._encoder.encode
        texts = {text for skill in skills for text in skill}
        self._known = known = {t: known[t] if t in known else encode(t) for t in texts}
        self._skills = [np.stack([known[text] for text in skill]) for skill in skills]
        sums = np.array([vectors.sum(axis=0) for vectors in self._skills])
        lengths = np.linalg.norm(sums, axis=1)
        self._means = sums / lengths[:, None]
        self._lexical.fit(skills)
        self._threshold = Threshold(_CALIBRATION, skills, lengths.tolist())

    def scores(self, text: str) -> Scores:
        by_words, threshold = self._lexical.scores(text)
        if not self._encoder.can_read(text):  # to the model, all such texts look alike
            scaled = [min(_WORDS_ALONE * each, 1) for each in by_words]
            return Scores(scaled, _WORDS_ALONE * threshold)
        scores = self._by_meaning_too(self._encoder.encode(text), np.array(by_words))
        return self._threshold.judge(scores.clip(0, 1).tolist())

    def _by_meaning_too(self, asked: Vectors, by_words: Vectors) -> Vectors:
        scores: Vectors = _MEANING * np.vecdot(self._means, asked) + _WORDS * by_words
        shortlist = np.argsort(-scores, kind="stable")[:_SHORTLIST]
        scores[shortlist] += _CLASSIFIER * _classify(asked, [self._skills[n] for n in shortlist])
        return scores


def _classify(asked: Vectors, skills: list[Vectors]) -> Vectors:
    """For each skill, near 1 among its texts, and near 0 among another's or far from all."""
    nearest = [each[np.argsort(-np.vecdot(each, asked))[:_TEXTS_PER_SKILL]] for each in skills]
    texts = np.concatenate(nearest)
    alike = _kernel(np.vecdot(texts[:, None], texts)) + _RIDGE * np.eye(len(texts))
    weights = np.linalg.solve(alike, _kernel(np.vecdot(texts, asked)))
    owners = np.repeat(np.arange(len(nearest)), list(map(len, nearest)))
    return np.bincount(owners, weights).clip(0, 1)


def _kernel(cosines: Vectors) -> Vectors:
    """1 for the same text, and 0 for unrelated ones."""
    return np.expm1(_SHARPNESS * cosines) / math.expm1(_SHARPNESS)
