"""A short run of the seeded fault test, and proof that its checks can fail."""

from msgspec.structs import replace

from benchmarks import faults


def test_every_task_reaches_one_final_state_whatever_is_killed_or_frozen():
    evidence = faults.gather(tasks=300, kills=4, seed=1)

    assert faults.violations(evidence) == []
    assert (len(evidence.accepted), evidence.faults.total()) == (300, 6)
    records = [evidence.records[task_id] for task_id in evidence.accepted]
    succeeded = [record for record in records if record.state == "succeeded"]
    assert len(succeeded) > 150, faults.summary(evidence)

    changed, cut, lost = (record.task_id for record in succeeded[:3])
    evidence.records[changed] = replace(evidence.records[changed], output={"trail": []})
    evidence.timelines[cut].pop()
    del evidence.records[lost], evidence.timelines[lost]
    evidence.starts.update(["a hop", "a hop"])
    evidence.logs += "\nTraceback"
    assert [check for check in faults.CHECKS if not list(check(evidence))] == []
