import re

import pytest

from agent_reach import Hop, Task
from benchmarks.processes import wait_until

OFTEN = {
    "id": "often",
    "cron": "* * * * * *",
    "task": {"tags": ["x"], "on_unrouted": "needs_human"},
}


def drawn(page):
    """Each step's state, in the order of the flow."""
    return [each["class"].split()[1] for _, each in page.elements if "box-" in each.get("id", "")]


def test_a_runs_page_shows_each_step_with_its_work_and_its_undoing(office, operator):
    address = f"/tasks/{(task_id := office.close_week().task_id)}"
    page = operator.get(address)
    assert drawn(page) == ["succeeded", "succeeded", "skipped", "awaiting_approval"]
    assert sum("marker-end" in each for _, each in page.elements) == 4

    operator.press(operator.get("/inbox"), "approve")
    office.client.wait(task_id)

    page = operator.get(address)
    assert drawn(page) == ["succeeded", "compensated", "skipped", "failed"]
    rows = [each for each in page.ids("") if re.fullmatch(r"step-\d|(task|call)-.*", each)]
    assert [each if "step" in each else each[:4] for each in rows] == [
        *("step-1", "task", "step-2", "call", "call", "step-4", "task", "step-3")
    ]
    assert "undo · call mail:send" in page.text
    assert "Traceback" in operator.get(f"/tasks/{page.ids('task-')[-1]}").text


def test_the_map_shows_who_starts_a_flow_and_what_its_steps_use(office, operator):
    @office.cluster.agent("analyst", token="token-of-analyst").skill
    def wrap_up(hop: Hop) -> None:
        hop.delegate(Task(flow="close-week", payload={"total": 1}))

    task_id = office.client.submit_task(Task(skill_id="wrap_up"), wait=0).task_id
    [run] = wait_until(
        lambda: office.operator.list_tasks(parent_task_id=task_id, state="awaiting_approval")
    )
    office.operator.approve(run.task_id, run.hold.hold_id)
    office.operator.wait(task_id)

    page = operator.get("/map")
    for row in (
        "wrap_up sub-task close-week 1 1",
        "close-week step check_totals 1 0",
        "close-week step send 1 1",
        "close-week call payments 1 0",
        "close-week call mail 1 0",
    ):
        assert row in page.text
    assert page.ids("flow-") == ["close-week"]


def test_a_flow_is_explained_and_started_from_try_it(office, operator):
    form = operator.get("/try?flow=close-week")
    assert '{ "total": 0 }' in form.text
    assert "No agent would take it" in operator.press(form, "try", flow="close-week").text
    typed = {"flow": "close-week", "payload": '{"total": 1}'}
    assert "The flow would start" in operator.press(form, "try", **typed).text
    assert len(drawn(operator.press(form, "try", **typed, do="submit"))) == 4


def test_a_schedule_shows_its_next_firing_and_after_run_now_its_last(office, operator):
    page = operator.get("/schedules")
    assert re.search(r"None yet Next firing in .*-02-29 02:00:00 CET", page.text)

    task_id = operator.press(page, "run").url.name
    assert office.operator.wait(task_id).output == "Thank you for writing."

    assert re.search(r"Last firing \d+ s ago succeeded", operator.get("/schedules").text)
    office.refund()
    assert operator.get("/tasks?schedule_id=leap-day").ids("task-") == [task_id]


@pytest.mark.settings({"schedules": [OFTEN]})
def test_a_skipped_firing_is_shown_with_its_reason(visitor):
    told = "skipped the task of an earlier firing has not ended"
    wait_until(lambda: told in visitor.get("/schedules").text, every=0.2)
