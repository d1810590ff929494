"""Instances that have gone or are failing, and drains that outlast them."""

import pytest

from agent_reach import Task
from agent_reach.protocol.manifest import Manifest, Runtime
from agent_reach.testing import Cluster
from agent_reach_hosting.protocol.snapshot import DrainFlag, Instance, Outcomes
from agent_reach_registry import departures, drains
from agent_reach_registry.health import Failures
from benchmarks.office import token_of
from benchmarks.processes import wait_until
from tests.cli.conftest import run
from tests.hosting.wire import beat, listed, register_reachable, send

QUICK = {"registry": {"ttl_sec": 0.6}}


def reasons(cluster):
    return {key: each["gone"]["reason"] for key, each in listed(cluster, "state=gone").items()}


def states(cluster):
    return {key: each["state"] for key, each in listed(cluster).items()}


def post(cluster, path, body=None):
    reply = send(cluster.registry_url, "POST", f"/v1/{path}", body)
    assert reply.status < 300, reply.body
    return reply.body and reply.json


def test_those_that_have_gone_are_listed_with_the_reason_across_a_restart(tmp_path):
    with Cluster({"data_dir": str(tmp_path / "data"), **QUICK}) as cluster:
        register_reachable(cluster, "killed", instance_id="k", auth_token="hush", tags=["Shop"])
        wait_until(lambda: reasons(cluster))
    with Cluster({"data_dir": str(tmp_path / "data")}) as cluster:
        register_reachable(cluster, instance_id="l")
        send(cluster.registry_url, "DELETE", "/v1/instances/l")
        for instance_id in ("old", "new"):
            runtime = {"endpoint": cluster.registry_url, "instance_id": instance_id}
            post(cluster, "agents", {"agent_id": "worker", "runtime": runtime})

        assert reasons(cluster) == {"k": "expired", "l": "left", "old": "replaced"}
        assert list(listed(cluster)) == ["new"]
        [killed] = listed(cluster, "state=gone&tag=shop").values()
        assert killed["last_heartbeat_at"] < killed["gone"]["at"]
        assert (killed["state"], killed["gone"]["skill_ids"]) == ("gone", ["work"])
        assert "expired" in run("agents", "--state", "gone", env=cluster.env).stdout
        assert "expired" in run("agents", "killed", env=cluster.env, code=4).stderr
        assert b"hush" not in (tmp_path / "data/registry.checkpoint").read_bytes()

        register_reachable(cluster, "killed", instance_id="k")
        assert "k" not in reasons(cluster)


def test_restarts_push_no_loss_out_and_a_day_does():
    def gone(agent_id, number, reason, at):
        instance = Instance(f"{agent_id}-{number}", Manifest(agent_id, Runtime()), "")
        return departures.departure(instance, reason, at, 0, None)

    lost = gone("lost", 0, "expired", 0)
    looping = [gone("looping", n, "expired", 1 + n) for n in range(3000)]
    routine = [gone(f"job{n}", 0, "left", 1 + n) for n in range(3000)]
    kept = departures.kept([lost, *looping, *routine], 4000)
    assert (len(kept), lost in kept) == (2000, True)
    assert [each for each in kept if each.manifest.agent_id == "looping"] == looping[:-21:-1]
    assert departures.kept([lost], 86400) == []


def test_a_restored_instance_is_late_until_it_is_heard_from(tmp_path):
    with Cluster({"data_dir": str(tmp_path / "data")}) as cluster:
        register_reachable(cluster, instance_id="i")
    with Cluster({"data_dir": str(tmp_path / "data")}) as cluster:
        item = listed(cluster)["i"]
        assert (item["state"], item["last_heartbeat_at"]) == ("late", None)
        assert b"none yet" in send(cluster.registry_url, "GET", "/agents/worker").body
        beat(cluster, "i")
        assert listed(cluster)["i"]["last_heartbeat_at"]
        assert listed(cluster, "state=late") == {}


def test_a_peer_tells_who_is_late_or_failing_and_why_one_has_gone():
    with Cluster({"registry": {"ttl_sec": 9}}) as far:
        register_reachable(far, instance_id="dead", heartbeat_interval_sec=0.01)
        register_reachable(far, instance_id="ill", heartbeat_interval_sec=3)
        post(far, "outcomes", {"ill": {"failed": 5}})
        with Cluster({"registry": {"peers": [far.registry_url]}}) as near:
            wanted = {"dead": "late", "ill": "failing"}
            wait_until(lambda: beat(far, "ill") and states(near) == wanted)
            send(far.registry_url, "DELETE", "/v1/instances/ill")
            wait_until(lambda: reasons(near).get("ill") == "left")


def test_a_replicas_drain_passes_to_its_successor_and_is_apart_from_its_agents(cluster):
    def start(instance_id, place):
        runtime = {"endpoint": f"{cluster.registry_url}/{place}", "instance_id": instance_id}
        post(cluster, "agents", {"agent_id": "worker", "runtime": runtime})

    start("a1", "a")
    start("b1", "b")
    post(cluster, "instances/a1/drain")
    send(cluster.registry_url, "DELETE", "/v1/instances/a1")
    start("a2", "a")
    assert states(cluster) == {"a2": "drained", "b1": "alive"}

    post(cluster, "agents/worker/drain")
    post(cluster, "agents/worker/undrain")
    assert states(cluster) == {"a2": "drained", "b1": "alive"}

    post(cluster, "agents/worker/drain")
    assert post(cluster, "instances/a2/undrain")["drained"] is True
    assert "stays drained" in run("drain", "b1", "--undo", env=cluster.env).stdout
    assert set(states(cluster).values()) == {"drained"}
    post(cluster, "agents/worker/undrain")
    start("a3", "a")
    assert states(cluster) == {"a3": "alive", "b1": "alive"}


def test_a_drain_that_the_first_release_had_lifted_stays_lifted():
    lifted, held = (Instance(key, Manifest(key, Runtime()), "", key == "b") for key in "ab")
    flags = {"instance a": DrainFlag(1, True), "agent a": DrainFlag(2, False)}
    flags = drains.from_first_release(flags | {"instance b": DrainFlag(1, True)}, [lifted, held])
    assert [drains.is_drained(each, flags) for each in (lifted, held)] == [False, True]


@pytest.mark.parametrize("every_sec", [0.01, 1, 60])
def test_half_of_its_attempts_failing_shows_at_any_rate_and_a_twentieth_does_not(every_sec):
    half, rare = Failures(), Failures()
    for number in range(200):
        now = number * every_sec
        half.add(Outcomes(number % 2, 1 - number % 2), now)
        rare.add(Outcomes(number % 20 > 0, number % 20 == 0), now)
        assert not rare.is_failing(now)
        assert half.is_failing(now) or number < 8
    assert not half.is_failing(now + 1800)


@pytest.mark.parametrize("at_once", [1, 4, 16])
def test_sixteen_successes_end_failing_however_they_are_reported(at_once):
    failures = Failures()
    failures.add(Outcomes(0, 500), 0)
    for _ in range(16 // at_once):
        assert failures.is_failing(1)
        failures.add(Outcomes(at_once, 0), 1)
    assert not failures.is_failing(1)


IDENTITIES = [
    {"id": name, "token": token_of(name), "roles": [role]}
    for name, role in (("worker", "agent"), ("ann", "caller"), ("boss", "operator"))
]


@pytest.mark.settings({"agents": IDENTITIES})
def test_the_last_error_has_no_detail_and_names_its_task_only_to_operators(cluster):
    @cluster.agent("worker", token=token_of("worker")).skill
    def work() -> str:
        raise ValueError("about Ada Lovelace")

    task = cluster.client(token_of("ann")).submit_task(Task(skill_id="work"))
    [item] = wait_until(lambda: listed(cluster, "state=failing", token_of("boss"))).values()
    assert item["last_error"].keys() == {"code", "at", "task_id"}
    assert item["last_error"]["code"] == task.error.code
    assert item["last_error"]["task_id"] == task.task_id
    [item] = listed(cluster, token=token_of("ann")).values()
    assert item["last_error"]["task_id"] is None
