"""Who did what stays on the record, and what waits for a person comes most urgent first."""

import json

import pytest

from agent_reach import Hop, Task
from agent_reach.protocol.errors import InvalidRequest
from benchmarks.office import Office, token_of
from benchmarks.processes import wait_until
from tests.cli.conftest import run
from tests.hosting.wire import send

LONG_NOTE = "Checked with the bank. " * 100 + "The end."


@pytest.fixture
def office(journal_url):
    router = {"journal": journal_url, "retry_backoff_sec": 0.01}
    with Office({"router": router, "limits": {"max_events": 20}}, guarded=True) as running:
        yield running


def get(office, path, who="on-call"):
    reply = send(office.cluster.router_url, "GET", f"/v1/{path}", token=token_of(who))
    assert reply.status == 200, reply.body
    return json.loads(reply.body)


def walk(office, path, who="on-call"):
    items, cursor = [], ""
    while cursor is not None:
        page = get(office, f"{path}?limit=2&cursor={cursor.replace(' ', '+')}", who)
        items, cursor = items + page["items"], page["next"]
    return items


def done_to(office, task_id):
    return [(it["by"], it["action"]) for it in walk(office, f"tasks/{task_id}/interventions")]


def cli(office, *args):
    env = office.cluster.env | {"AGENT_REACH_TOKEN": token_of("on-call")}
    return " ".join(run(*args, env=env).stdout.split())


def next_hold(office, task_id, kind):
    def found():
        return [each for each in office.operator.get_task(task_id).holds if each.kind == kind]

    return wait_until(found)[0].hold_id


def test_decisions_and_warnings_outlast_a_full_timeline_and_notes_are_for_operators(office):
    @office.cluster.agent("billing", token=token_of("billing")).skill
    def settle(hop: Hop) -> None:
        for number in range(50):
            hop.progress(number)
        hop.log("the rate is stale", level="warning")
        hop.ask("Which account?")
        hop.reach("payments", "pay_out", {"amount": 7})
        hop.delegate(Task(skill_id="refund", payload={"order_id": "A", "amount": 1}))

    task_id = office.client.submit_task(Task(skill_id="settle")).task_id
    wait_until(lambda: "truncated" in [each.type for each in office.client.events(task_id)])
    office.client.answer(task_id, next_hold(office, task_id, "input"), "savings")
    office.operator.approve(task_id, next_hold(office, task_id, "approval"), note=LONG_NOTE)
    office.operator.deny(task_id, next_hold(office, task_id, "approval"), note="too late")
    office.client.wait(task_id)

    answer, approval, denial = walk(office, f"tasks/{task_id}/interventions")
    assert (answer["by"], answer["answer"]) == ("portal", "savings")
    assert (approval["subject"], approval["note"]) == ("payments:pay_out", LONG_NOTE)
    assert (denial["action"], denial["task_id"] != task_id) == ("deny", True)
    assert "the rate is stale" in str(office.client.events(task_id))
    shown = cli(office, "tasks", "show", task_id)
    assert "on-call approved a call: payments:pay_out" in shown
    assert f"note: {LONG_NOTE}" in shown
    for path in ("interventions", "events"):
        assert "Checked" not in str(get(office, f"tasks/{task_id}/{path}", "portal"))


def test_who_paused_cancelled_retried_or_ran_a_schedule_is_on_record(office):
    task_id = office.refund().task_id
    office.operator.pause(task_id)
    office.client.resume(task_id)
    office.client.cancel(task_id)
    office.operator.cancel(task_id)
    retry_id = office.operator.retry(task_id).task_id
    office.client.cancel(retry_id)
    office.client.retry(task_id)
    fired = office.operator.run_schedule("leap-day").task_id

    assert done_to(office, task_id) == [
        *(("on-call", "pause"), ("portal", "resume"), ("portal", "cancel"), ("on-call", "retry")),
        ("portal", "retry"),
    ]
    assert done_to(office, retry_id) == [
        ("on-call", "retry"),
        ("portal", "cancel"),
        ("portal", "retry"),
    ]
    assert done_to(office, fired) == [("on-call", "run_schedule")]
    assert office.operator.list_schedules()[0].last.reason == "run by on-call"


def test_routing_again_never_ends_a_task_for_want_of_an_agent(office):
    task = office.complaint()
    with pytest.raises(InvalidRequest, match="did you mean 'support'"):
        office.operator.resolve(task.task_id, task.hold.hold_id, tags=["suport"])

    office.operator.resolve(task.task_id, task.hold.hold_id, tags=["weekly-report"])  # no week

    assert next_hold(office, task.task_id, "human") != task.hold.hold_id
    assert done_to(office, task.task_id) == [("on-call", "route_again")]


def test_each_queue_is_counted_whole_and_paged_from_its_most_urgent_end(office):
    @office.cluster.agent("billing", token=token_of("billing")).skill
    def wonder(within_sec: int, hop: Hop) -> None:
        hop.ask("Well?", timeout_sec=within_sec)

    asking = [Task(skill_id="wonder", payload={"within_sec": sec}) for sec in (900, 300, 600)]
    late, soon, middle = (office.client.submit_task(each).task_id for each in asking)
    held = [office.refund().task_id, office.held_call().call_id, office.refund().task_id]
    letters = [office.dead_letter(str(number)).call_id for number in range(3)]
    stuck, paused = office.complaint(), office.refund()
    office.operator.pause(paused.task_id)
    office.operator.approve(paused.task_id, paused.hold.hold_id)

    for queue, ids in {
        "questions": [soon, middle, late],
        "approvals": held,
        "needs_human": [stuck.task_id],
        "paused": [paused.task_id],
        "dead_letters": letters,
    }.items():
        for who in ("on-call", "portal"):
            items = walk(office, f"inbox/{queue}", who)
            assert [
                it["task"]["task_id"] if "task" in it else it["call"]["call_id"] for it in items
            ] == ids
        assert get(office, f"inbox/{queue}?limit=1")["total"] == len(ids)
        assert get(office, f"inbox/{queue}", "mailer") == {"items": [], "next": None, "total": 0}
    shown = cli(office, "inbox", "--limit", 1)
    assert "3 to answer, 3 to approve, 1 to resolve, 1 paused, 3 dead letters" in shown
    assert (letters[0] in shown, letters[2] in shown) == (True, False)
