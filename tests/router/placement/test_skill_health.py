"""Outages, with a hand-driven clock."""

from random import Random

import pytest

from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Attempt, Error
from agent_reach_router.placement.skill_health import SkillHealth
from agent_reach_router.tasks import backoff

ERROR = Error("broke")


def fail(health, *pairs, usable="ab", now=0, has_worked=True):
    for task_id, instance_id in pairs:
        health.failed(task_id, instance_id, ERROR, usable, now, has_worked=has_worked)
    return health


def working():
    health = SkillHealth("work")
    health.succeeded(1, now=0)
    return health


def attempt(code, counts=True):
    made = Attempt(1, 1, "agent", "instance", "work", "tags", moment(0))
    made.status, made.error, made.counts = "failed", Error(code), counts
    return made


@pytest.mark.parametrize(
    ("failures", "is_outage"),
    [
        (["1a", "2b", "3a"], True),
        (["1a", "2a", "3a", "4a"], False),  # one instance is ill
        (["1a", "1b", "2a", "2b"], False),  # two payloads are bad
    ],
)
def test_an_outage_is_several_tasks_failing_on_every_instance(failures, is_outage):
    assert fail(working(), *failures).is_in_outage == is_outage


def test_a_skill_that_fails_only_where_it_never_worked_is_probed_at_its_tasks_cost():
    health = fail(working(), "1a", "2b", "3a", has_worked=False)
    assert (health.is_failing, health.is_in_outage) == (True, False)


@pytest.mark.parametrize("end", [lambda it: it.succeeded(1, now=2), lambda it: it.forget("1")])
def test_it_ends_with_one_success_or_when_few_failing_tasks_are_left(end):
    health = fail(working(), "1a", "2b", "3a")
    end(health)
    assert not health.is_failing and not health.is_in_outage


def test_a_minutes_outage_is_probed_about_once_a_second():
    health, now = fail(working(), "1a", "2b", "3a"), 0
    while now < 60:
        health.probed(100, 100, now)
        now = fail(health, "1a", now=now).next_probe_at
    assert 60 <= health.probes <= 70


def test_a_long_queue_is_swept_well_within_the_default_deadline():
    health, now = fail(working(), "1a", "2b", "3a"), 0
    for untried in range(500, 100, -1):
        health.probed(500, untried, now)
        now = fail(health, "1a", now=now).next_probe_at
    assert now < 250


def test_a_hop_from_before_an_outage_does_not_end_it():
    health = fail(working(), "1a", "2b", "3a", now=10)
    health.succeeded(15, now=20)
    assert (health.is_failing, health.is_in_outage) == (False, True)
    assert fail(health, "4a", now=20).is_failing


def test_tasks_with_short_deadlines_do_not_make_a_skill_seem_slow():
    health = working()
    for _ in range(5000):
        health.was_cut_off(0.1)
    assert health.time_needed_sec == pytest.approx(1.2)


def test_pauses_grow_are_jittered_and_have_a_ceiling():
    random = Random(1)
    for count, least in [(1, 1), (2, 2), (3, 4), (7, 60), (5000, 60)]:
        pauses = {backoff.pause_sec([attempt("broke")] * count, 1, random) for _ in range(20)}
        assert len(pauses) == 20
        assert least <= min(pauses) < max(pauses) <= 1.5 * least


def test_failures_that_cost_nothing_leave_a_task_ready_to_probe():
    assert backoff.pause_sec([attempt("broke", counts=False)] * 20, 1, Random(1)) <= 12


def test_shared_crashes_count_once_a_hop_has_crashed_alone():
    shared = [attempt("connection_lost", counts=False)] * 3
    assert [backoff.max_suspects(shared[:count]) for count in range(4)] == [None, None, 8, 1]
    assert backoff.spent(shared, on_fallback=False) == 0
    assert backoff.spent([*shared, attempt("connection_lost")], on_fallback=False) == 4
