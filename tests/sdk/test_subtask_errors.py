"""A handler that leaves its sub-task's TaskError uncaught."""

import pytest

from agent_reach import Fail, Hop, Task


@pytest.mark.parametrize(
    ("raised", "code", "attempts"),
    [
        (Fail("no such order", code="nope"), "nope", 1),
        (OSError("no such order"), "handler_error", 3),
    ],
)
def test_it_is_retried_only_if_the_failure_may_pass(cluster, client, raised, code, attempts):
    agent = cluster.agent()

    @agent.skill
    def lookup():
        raise raised

    @agent.skill
    def refund(hop: Hop):
        return hop.delegate(Task(skill_id="lookup")).output_as(int)

    record = client.submit_task(Task(skill_id="refund"))

    assert (record.state, record.error.code, len(record.attempts)) == ("failed", code, attempts)
    assert "no such order" in record.error.detail
