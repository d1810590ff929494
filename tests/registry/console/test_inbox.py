import json

import pytest

from agent_reach import Hop, Task
from agent_reach_registry.console import calls
from benchmarks.processes import wait_until
from tests.hosting.wire import send
from tests.registry.console.conftest import OPERATOR


def test_a_decision_is_made_in_the_operators_name_and_only_once(office, operator):
    task_id = office.refund().task_id
    inbox = operator.get("/inbox")
    assert '"amount": 129.5' in inbox.text

    assert "Nothing is waiting" in operator.press(inbox, "deny", note="not ours").text
    assert operator.press(inbox, "approve").status == 409

    assert (office.client.get_task(task_id).state, office.outside.accepted) == ("denied", [])
    [denial] = (
        each.data
        for each in office.cluster.client(OPERATOR).events(task_id)
        if each.type == "denied"
    )
    assert (denial["by"], denial["note"]) == ("on-call", "not ours")


@pytest.mark.parametrize(
    ("typed", "state", "output"),
    [
        ({"how": "output", "output": f"[{2**70}]"}, "succeeded", [2**70]),
        ({"how": "error", "error": "ask legal", "output": "ignored"}, "failed", None),
        ({"how": "tags", "tags": "legal,"}, "succeeded", "noted"),
    ],
)
def test_a_person_resolves_what_agents_rejected(office, operator, typed, state, output):
    @office.cluster.agent("auditor", token="token-of-auditor").skill
    def legal(text: str) -> str:
        return "noted"

    task_id = office.complaint().task_id
    inbox = operator.get("/inbox")
    assert "help-desk said a legal dispute" in inbox.text
    assert operator.press(inbox, "resolve", how="output", output="{").status == 422

    operator.press(inbox, "resolve", **typed)

    task = office.client.wait(task_id)
    assert (task.state, task.output) == (state, output)


def test_a_held_call_and_the_task_that_it_holds_are_one_decision(office, operator):
    @office.cluster.agent("billing", token="token-of-billing").skill
    def pay(hop: Hop) -> None:
        hop.reach("payments", "pay_out", {"amount": 7})

    task_id = office.client.submit_task(Task(skill_id="pay")).task_id
    inbox = operator.get("/inbox")
    assert len(inbox.ids("hold-")) == 1

    operator.press(inbox, "approve")

    assert office.client.wait(task_id).state == "succeeded"
    assert office.outside.accepted == [("/payouts", {"amount": 7})]


def test_a_dead_letter_that_fails_again_stays_until_it_is_discarded(office, operator):
    call_id = office.dead_letter().call_id
    office.outside.is_down = True
    operator.press(operator.get("/inbox"), "retry")
    wait_until(lambda: operator.get("/inbox").ids("dead-") == ["letters", call_id])

    page = operator.press(operator.get(f"/calls/{call_id}"), "discard", note="sent by post")

    assert "on-call chose to discardsent by post" in page.text
    assert operator.get("/inbox").ids("dead-") == ["letters"]


def test_the_audit_log_is_filtered_and_exported_whole(office, operator, monkeypatch):
    monkeypatch.setattr(calls, "_EXPORT_PAGE", 2)
    sent = [{"n": 2**70 + number, "text": "two\nlines, 两行"} for number in range(5)]
    for params in sent:
        office.client.reach("mail", "send", params)
    office.client.reach("payments", "refund", {})
    dead = office.dead_letter().call_id

    page = operator.get("/calls?state=failed")
    assert page.ids("call-") == [dead]
    assert "17% (1 of 6)" in page.text

    page = operator.get("/calls?target_id=mail&state=delivered")
    [address] = (each for each in page.addresses("href") if each.name == "calls.jsonl")
    export = send(office.cluster.registry_url, "GET", address.raw_path_qs, token=OPERATOR)
    assert [json.loads(line)["params"] for line in export.body.splitlines()] == sent[::-1]
    assert export.headers["Content-Disposition"].startswith("attachment")
