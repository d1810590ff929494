import pytest

from agent_reach_hosting.protocol.snapshot import Outcomes, Score
from agent_reach_hosting.settings import HealthWeights
from agent_reach_registry.health import Health, OutcomeStats, is_worth_publishing
from agent_reach_registry.leases import Lease
from benchmarks.processes import wait_until
from tests.hosting.wire import answering, beat, listed, register, route, send


@pytest.mark.parametrize(
    ("part", "score"), [("success", 0.6), ("load", 0.75), ("speed", 0.8), ("freshness", 0.85)]
)
def test_each_part_has_its_weight(part, score):
    assert Health(1, 1, 1, 1)._replace(**{part: 0}).score(HealthWeights()).health == score


def test_a_new_instance_is_healthy_and_one_failure_does_not_condemn_it():
    record = OutcomeStats()
    assert record.success_and_speed(1000) == (1, 1)
    record.add(Outcomes(failed=1), 1000)
    assert record.success_and_speed(1000) == (0.75, 1)


@pytest.mark.parametrize("bad", [Outcomes(failed=10**6), Outcomes(10**6, slowness=10**9)])
def test_any_past_fades_without_traffic_and_is_outweighed_by_good_work(bad):
    record = OutcomeStats()
    record.add(bad, 0)
    fading = [min(record.success_and_speed(now)) for now in (0, 60, 120, 600)]
    assert fading == sorted(fading)
    assert 0 <= fading[0] < 0.05 < 0.99 < fading[-1]
    record.add(Outcomes(succeeded=1000), 1)
    assert min(record.success_and_speed(1)) > 0.9


def test_freshness_forgives_jitter_and_then_falls():
    lease = Lease("worker", interval_sec=10, renewed_at=0)
    assert [lease.freshness(now) for now in (13, 30, 45, 80)] == [1, 0.5, 0, 0]


def test_a_score_travels_when_it_has_moved_enough_or_is_perfect_again():
    assert not is_worth_publishing(Score(), Score(0.99, 1))
    assert is_worth_publishing(Score(), Score(0.97, 1))
    assert is_worth_publishing(Score(0.99, 1), Score())


@pytest.mark.settings({"registry": {"ttl_sec": 6}})
def test_traffic_leaves_a_loaded_instance_and_comes_back(cluster):
    def chosen_when(**loads):
        for instance_id, load_level in loads.items():
            beat(cluster, instance_id, load_level=load_level)
        return {route(cluster, tags=["work"])["instance_id"] for _ in range(10)}

    for name in "ab":
        register(cluster, instance_id=name)
    wait_until(lambda: chosen_when(a=1, b=0.2) == {"b"})
    wait_until(lambda: chosen_when(a=0, b=0.2) == {"a"})


def test_failures_that_a_router_saw_count_and_heartbeats_do_not_wipe_them(cluster):
    failure = {"status": "failed", "error": {"code": "broken"}, "retryable": False}
    with answering(failure) as (url, _):
        register(cluster, instance_id="i", endpoint=url)
        send(cluster.router_url, "POST", "/v1/tasks", {"tags": ["work"]})
    wait_until(lambda: listed(cluster)["i"]["history_success_rate"] < 1)
    beat(cluster, "i")
    register(cluster, instance_id="i", endpoint=url)
    assert listed(cluster)["i"]["history_success_rate"] < 1
