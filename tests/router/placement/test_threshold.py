"""The default threshold keeps strays out at every size of fleet, and the user's own is kept."""

from random import Random

import pytest

from agent_reach_hosting.settings.placement import IntentSettings
from agent_reach_router.placement.intent.index import Index
from agent_reach_router.placement.intent.threshold import Calibration, Threshold
from agent_reach_router.placement.member import Profile
from tests.router.placement import samples


def profiles(skills):
    return [Profile(name, texts[0], texts[1:], ()) for name, texts in skills.items()]


DESCRIBED = [Profile(name, text, (), ()) for name, text in samples.ENGLISH.items()]
OFFICE = profiles(samples.OFFICE)
FLEETS = {
    "descriptions": (DESCRIBED, samples.ENGLISH_QUERIES),
    "examples": (OFFICE, samples.OFFICE_QUERIES),
    "mixed": (DESCRIBED + OFFICE, samples.ENGLISH_QUERIES | samples.OFFICE_QUERIES),
    "Chinese": (profiles(samples.CHINESE), samples.CHINESE_QUERIES),
    "Russian": (profiles(samples.RUSSIAN), samples.RUSSIAN_QUERIES),
}


@pytest.fixture(scope="module", params=["lexical", "embedding"])
def settings(request):
    options = {"model": request.getfixturevalue("model")} if request.param == "embedding" else {}
    return IntentSettings(matcher=request.param, **options)


@pytest.fixture(scope="module")
def index(settings):
    return Index(settings)


async def choice(index, settings, fleet, text):
    [best, *_], threshold = await index.rank(text, frozenset(fleet), settings)
    return best.profile.skill_id if best.score >= threshold else None


@pytest.mark.parametrize("size", [3, *(pytest.param(n, marks=pytest.mark.long) for n in (1, 2, 5))])
@pytest.mark.parametrize(
    ("kind", "least_right"),
    [
        ("descriptions", {"lexical": 0.7, "embedding": 0.9}),
        ("examples", {"lexical": 0.7, "embedding": 0.9}),
        ("mixed", {"lexical": 0.7, "embedding": 0.9}),
        ("Chinese", {"lexical": 0.8, "embedding": 0.8}),
        ("Russian", {"lexical": 0.8, "embedding": 0.8}),
    ],
    ids=list(FLEETS),
)
async def test_a_small_fleet_takes_its_own_intents_and_few_strays(
    index, settings, kind, least_right, size
):
    skills, queries = FLEETS[kind]
    deck, right, accepted = Random(size).sample(skills, len(skills)), [], []
    for at in range(len(deck)):
        fleet = (deck * 2)[at : at + size]
        for meant, texts in queries.items():
            chosen = [await choice(index, settings, fleet, text) for text in texts]
            if any(each.skill_id == meant for each in fleet):
                right += [each == meant for each in chosen]
            else:
                accepted += [each is not None for each in chosen]
    assert sum(accepted) / len(accepted) <= 0.1
    assert sum(right) / len(right) >= least_right[settings.matcher]


async def test_a_skills_own_examples_always_find_it(index, settings):
    for skill in OFFICE:
        for text in skill.examples:
            assert await choice(index, settings, DESCRIBED + OFFICE, text) == skill.skill_id


async def test_many_agents_with_one_skill_do_not_raise_its_threshold(index, settings):
    twins = [Profile("refund", samples.ENGLISH["refund"], (), (f"shop{n}",)) for n in range(20)]
    assert await choice(index, settings, twins, "I want my money back") == "refund"
    assert await choice(index, settings, twins, "tell me a joke") is None


@pytest.mark.parametrize("text", ["restart the server", "где моя посылка"])
async def test_the_users_threshold_stands_in_any_fleet(index, settings, text):
    own = IntentSettings(matcher=settings.matcher, model=settings.model, threshold=0.42)
    for fleet in (OFFICE[:1], OFFICE):
        assert (await index.rank(text, frozenset(fleet), own))[1] == 0.42


CURVES = Calibration(names_alone={1: 0.1, 4: 0.3}, many_texts={1: 0.2, 4: 0.2})


@pytest.mark.parametrize(("size", "expected"), [(1, 0.1), (2, 0.2), (4, 0.3), (1000, 0.3)])
def test_the_base_follows_the_logarithm_of_the_size_and_then_levels_off(size, expected):
    threshold = Threshold(CURVES, [[str(n)] for n in range(size)], [1] * size)
    assert threshold.judge([0] * size).threshold == pytest.approx(expected)


def test_half_of_what_the_other_skills_score_is_added():
    threshold = Threshold(CURVES, [[name] for name in "abcde"], [1] * 5)
    assert threshold.judge([0.1, 0.9, 0.1, 0.3, 0.3]).threshold == pytest.approx(0.3 + 0.1)


def test_the_best_skill_needs_more_if_its_texts_are_alike():
    lengths = [6**0.5, 6, 1, 1]  # of six unrelated texts, and of six that mean the same
    threshold = Threshold(CURVES, ["abcdef", "ghijkl", "m", "n"], lengths)
    assert threshold.judge([1, 0, 0, 0]).threshold == pytest.approx(0.25)
    assert threshold.judge([0, 1, 0, 0]).threshold == pytest.approx(0.4)
