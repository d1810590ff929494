"""An agent is killed, frozen or stopped with work in its hands."""

from benchmarks.processes import wait_until


def test_no_task_fails_when_a_replica_is_killed_under_load(deploy):
    site = deploy()
    link, http, _ = site.agents(link="link", http="http", survivor="link")

    with site.steady_load() as records:
        http.kill()  # which leaves two replicas
        wait_until(lambda: records[-1].output == "link")
        link.kill()

    assert {record.state for record in records} == {"succeeded"}
    assert {record.output for record in records} == {"link", "http", "survivor"}


def test_stopping_agents_under_load_loses_nothing_and_repeats_nothing(deploy):
    site = deploy()
    link, http, _ = site.agents(link="link", http="http", survivor="link")

    with site.steady_load() as records:
        assert (link.terminate(), http.terminate()) == (0, 0)

    assert {record.state for record in records} == {"succeeded"}
    assert site.starts.counts() == {f"{each.task_id} {each.output}": 1 for each in records}
    assert len(site.instances()) == 1
    assert link.log == http.log == ""


def test_a_frozen_agents_hops_move_on_once_it_has_expired(deploy):
    site = deploy(ttl_sec=2)
    frozen = site.agents(link="link", http="http")
    futures = site.in_mid_handler("slow", 20)
    site.agents(survivor="link")

    for agent in frozen:
        agent.freeze()
    site.open_gate()

    records = [future.result(60) for future in futures]
    assert {(record.state, record.output) for record in records} == {("succeeded", "survivor")}
    assert len({record.attempts[0].instance_id for record in records}) == 2

    for agent in frozen:
        agent.thaw()
    wait_until(lambda: len(site.instances()) == 3)
    assert [site.client.get_task(record.task_id) for record in records] == records
