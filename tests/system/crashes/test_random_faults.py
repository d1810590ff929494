"""Short runs of the seeded fault test, and proof that its checks can fail."""

import pytest
from msgspec.structs import replace

from benchmarks import faults


@pytest.mark.long
def test_every_task_ends_once_and_no_side_effect_is_done_twice_whatever_is_killed_or_frozen():
    evidence = faults.gather(tasks=300, kills=4, seed=1)

    assert faults.violations(evidence) == []
    assert (len(evidence.accepted), evidence.faults.total()) == (300, 6)
    records = [evidence.records[task_id] for task_id in evidence.accepted]
    succeeded = [record for record in records if record.state == "succeeded"]
    assert len(succeeded) > 150, faults.summary(evidence)
    delivered = [call for call in evidence.calls.values() if call.state == "delivered"]
    assert {call.action for call in delivered} == set(faults.ACTIONS)
    assert sum(call.repeat_count for call in delivered) > 20, faults.summary(evidence)

    changed, cut, lost = (record.task_id for record in succeeded[:3])
    evidence.records[changed] = replace(evidence.records[changed], output={"trail": []})
    evidence.timelines[cut].pop()
    del evidence.records[lost], evidence.timelines[lost]
    evidence.starts.update(["a hop", "a hop"])
    evidence.side_effects += [["pay", "a side effect", "no call"]] * 2
    delivered[0].state = "running"
    evidence.logs += "\nTraceback"
    assert [check for check in faults.CHECKS if not list(check(evidence))] == []


@pytest.mark.timeout(300)  # many starts of Python, on a machine that may be loaded
@pytest.mark.long
def test_the_same_holds_on_postgresql_while_it_crashes_and_registries_fail_too(postgres):
    evidence = faults.gather(tasks=200, kills=4, seed=1, database=postgres)

    assert faults.violations(evidence) == []
    assert len(evidence.accepted) == 200
    struck = {"router kill", "router freeze", "registry kill", "database crash", "database restart"}
    assert struck <= evidence.faults.keys()
    states = [evidence.records[task_id].state for task_id in evidence.accepted]
    assert states.count("succeeded") > 100, faults.summary(evidence)
