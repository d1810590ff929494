from urllib.parse import quote

import pytest

from agent_reach.testing import Cluster
from agent_reach_registry.leases import AwakeClock, Leases
from benchmarks.processes import wait_until
from tests.hosting.wire import beat, listed, register, route, send


def post(cluster, path, body=None):
    return send(cluster.registry_url, "POST", path, body)


def states(cluster):
    return {key: item["state"] for key, item in listed(cluster).items()}


def test_leases_lapse_one_ttl_after_their_last_renewal():
    leases = Leases()
    for now, instance_id in enumerate("abc"):
        leases.grant(instance_id, "worker", 1, now)
    leases.renew("a", 5)
    assert [leases.lapsed(now, 10) for now in (10.9, 11, 15)] == [[], ["b"], ["b", "c", "a"]]


def test_time_for_which_the_registry_was_frozen_does_not_count():
    clock = AwakeClock(100, max_gap_sec=2)
    assert [clock.read(now) for now in (101, 102, 1000, 1001)] == [1, 2, 4, 5]


@pytest.mark.settings({"registry": {"ttl_sec": 1.5}})
def test_a_silent_instance_is_late_and_then_gone_whatever_its_twins_clock_says(cluster):
    register(cluster, instance_id="beating")
    register(cluster, instance_id="silent", heartbeat_interval_sec=0.05)
    assert beat(cluster, "silent", timestamp=1e12).status == 204

    def silent_is(state):
        assert beat(cluster, "beating", timestamp=0).status == 204
        return states(cluster).get("silent") == state

    wait_until(lambda: silent_is("late"))
    wait_until(lambda: silent_is(None))
    assert list(listed(cluster)) == ["beating"]
    assert beat(cluster, "silent").problem == (404, "unknown_instance")


def test_heartbeats_and_reports_are_shown(cluster):
    register(cluster, instance_id="i")
    report = {"running_hops": 2, "avg_duration_ms": {"work": 1.5}, "recent_outcomes": {"done": 7}}
    assert beat(cluster, "i", timestamp=12.5, load_level=0.4).status == 204
    assert post(cluster, "/v1/instances/i/report", report).status == 204
    assert beat(cluster, "i", load_level=1.1).pointers == ["/load_level"]
    item = listed(cluster)["i"]
    assert (item["last_heartbeat_timestamp"], item["load_level"]) == (12.5, 0.4)
    assert item["report"] == report


@pytest.mark.parametrize("whom", ["agents/worker", "instances/i"])
def test_a_drain_outlasts_heartbeats_registrations_and_a_restart(tmp_path, whom):
    with Cluster({"data_dir": str(tmp_path)}) as cluster:
        register(cluster, instance_id="i")
        assert post(cluster, f"/v1/{whom}/drain").json["drained"] is True
        beat(cluster, "i")
        register(cluster, instance_id="i")
        assert states(cluster) == {"i": "drained"}
    with Cluster({"data_dir": str(tmp_path)}) as cluster:
        register(cluster, instance_id="i")
        assert [each["code"] for each in route(cluster, tags=["work"])["reasons"]] == ["drained"]
        post(cluster, f"/v1/{whom}/undrain")
        assert route(cluster, tags=["work"])["instance_id"] == "i"


def test_draining_an_agent_covers_its_later_instances_and_draining_an_instance_does_not(cluster):
    name = "摘要 {1}"
    register(cluster, name, instance_id="a1")
    register(cluster, instance_id="b1")
    post(cluster, f"/v1/agents/{quote(name)}/drain")
    post(cluster, "/v1/instances/b1/drain")
    send(cluster.registry_url, "DELETE", "/v1/instances/a1")
    register(cluster, name, instance_id="a2")
    register(cluster, instance_id="b2")
    drained = {key for key, state in states(cluster).items() if state == "drained"}
    assert drained == {"a2", "b1"}


def test_a_misspelt_drain_is_not_taken_for_a_success(cluster):
    assert post(cluster, "/v1/agents/nobody/drain").problem == (404, "unknown_agent")
    assert post(cluster, "/v1/instances/nobody/drain").problem == (404, "unknown_instance")
