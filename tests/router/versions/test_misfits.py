"""Accepted work whose version has gone, and whose payload the live one refuses."""

import pytest

from agent_reach import Hop, Task
from agent_reach.testing import Cluster
from agent_reach_router.tasks import queueing
from benchmarks.processes import wait_until
from tests.router.versions.rollout import Rollout, split


@pytest.mark.parametrize("is_remembered", [True, False])
def test_it_goes_to_a_person_and_then_on_with_its_answer(monkeypatch, is_remembered):
    def refund(order: str, hop: Hop):
        return hop.ask(f"Refund {order}?")

    def renamed(order_id: str):
        return order_id

    def deploy(version, handler):
        agent = cluster.agent("writer", version=version)
        agent.skill("refund", suspend_after_sec=0)(handler)
        return agent

    def once(condition):
        return wait_until(lambda: condition(record := client.get_task("t")) and record)

    if not is_remembered:
        monkeypatch.setattr(queueing, "REMEMBERED_SEC", 0)
    with Cluster({"router": {"task_timeout_sec": 2}}) as cluster:
        client, old = cluster.client(), deploy("1", refund)
        request = Task(skill_id="refund", payload={"order": "A"}, task_id="t")
        question = client.submit_task(request).hold
        once(lambda it: it.attempts[-1].status == "suspended")
        deploy("2", renamed)
        old.stop()
        Rollout(cluster).settle()

        client.answer("t", question.hold_id, "yes")

        held = once(lambda it: it.state == "needs_human" or it.finished_at)
        assert held.state == "needs_human" and "/order_id" in held.hold.reason
        waits = [each.data["reason"] for each in client.events("t") if each.type == "queued"]
        assert any("/order_id" in each for each in waits) == is_remembered
        deploy("1", refund)
        Rollout(cluster).settle()
        client.resolve("t", held.hold.hold_id, tags=["refund"])
        assert split([once(lambda it: it.finished_at)]) == {"yes": 1}
