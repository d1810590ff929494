"""Several holds at once, in one task and below it."""

import pytest

from agent_reach import Hop, Reject, Task
from benchmarks.processes import wait_until

STEPS = [
    {"id": "left", "tags": ["pay"], "approval_required": True},
    {"id": "right", "tags": ["pay"], "approval_required": True},
    {"id": "odd", "tags": ["refuse"]},
    {"id": "deep", "tags": ["boss"]},
]


@pytest.mark.settings({"flows": [{"id": "wide", "steps": STEPS}]})
@pytest.mark.parametrize("address", ["/inbox", "/tasks/t"])
def test_every_hold_has_one_card_that_decides_it(cluster, client, visitor, address):
    agent = cluster.agent("worker")

    @agent.skill
    def pay() -> None:
        pass

    @agent.skill
    def refuse() -> None:
        raise Reject("not mine")

    @agent.skill
    def boss(hop: Hop) -> None:
        hop.delegate(Task(tags=["pay"], payload={}, context={"approval_required": True}))

    client.submit_task(Task(task_id="t", flow="wide", payload={}), wait=0)
    wait_until(lambda: len(client.get_task("t").holds) == 4)
    holds = {each.hold_id: each for each in client.get_task("t").holds}

    page = visitor.get(address)

    assert sorted(page.ids("hold-")) == sorted(holds)
    assert len(set(page.ids("form-"))) == len(page.ids("form-"))
    linked = {each.path for each in page.addresses("href")}
    assert {f"/tasks/{each.task_id}" for each in holds.values()} - {address} <= linked
    for (action, *_), hidden in reversed(page.forms):
        if hold := holds.get(hidden.get("hold_id")):
            assert action.endswith("resolve" if hold.kind == "human" else "approve")
            assert visitor.post(action, hidden | {"how": "output", "output": "1"}).status == 200
    wait_until(lambda: client.get_task("t").state == "succeeded")
