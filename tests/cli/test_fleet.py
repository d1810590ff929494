import re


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
