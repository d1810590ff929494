import re

from agent_reach.testing import Cluster
from benchmarks.processes import wait_until
from tests.cli.conftest import run
from tests.hosting.wire import beat, listed, register_reachable


def test_agents_are_listed_with_their_replicas_and_described(cli, cluster, worker):
    cluster.agent("worker")

    assert re.search(r"^worker +2 alive .* count", cli("agents").stdout, re.M)
    assert "takes  text: string, by?: integer" in cli("agents", "worker").stdout
    assert len(cli.json("agents", "--tag", "work")) == 1
    assert "No agents" in cli("agents", "--tag", "play").stdout
    cli("agents", "nobody", code=4)


def test_an_agent_and_an_instance_are_drained_and_undrained(cli, worker):
    [instance] = (each["instance_id"] for each in cli.json("agents"))

    cli("drain", "worker")
    assert "1 drained" in cli("agents").stdout
    assert cli.json("drain", "worker", "--undo") == {"drained": False, "agent_id": "worker"}
    assert f"The instance {instance} gets no new hops" in cli("drain", instance).stdout
    assert f"{instance}  drained" in cli("agents", "worker").stdout
    cli("drain", instance, "--undo")

    assert "1 alive" in cli("agents").stdout
    assert "no instance worker" in cli("drain", "worker", "--instance", code=4).stderr


def test_a_peers_instances_are_listed_without_the_load_that_only_the_peer_knows(cluster):
    register_reachable(cluster, "shared", instance_id="theirs")
    register_reachable(cluster, "remote")
    with Cluster({"registry": {"peers": [cluster.registry_url]}}) as near:
        register_reachable(near, "shared", instance_id="ours")
        beat(near, "ours", "shared", load_level=0.5)
        wait_until(lambda: len(listed(near)) == 3)
        fleet, shared = (run("agents", *each, env=near.env).stdout for each in ([], ["shared"]))
    assert re.search(r"^remote +1 alive +1.00 +- +work\nshared +2 \w+.* 50% +work", fleet, re.M)
    assert re.search(r"^ours .* 50% .*\ntheirs +alive +1.00 +- ", shared, re.M)
