"""Whatever agents and callers write stays text, on every page that a link leads to."""

import json
from dataclasses import dataclass
from typing import Literal

import pytest

from agent_reach import Handoff, Hop, Reject, Task
from benchmarks.office import Office
from tests.hosting.wire import NOWHERE
from tests.registry.console.visitor import Visitor

MARKUP = "\"'><marquee onstart=x>{{7*7}}&amp;?#%"
CLOSING = f"</textarea></title></pre>{MARKUP}"
BANK = {
    "id": "bank",
    "base_url": NOWHERE,
    "actions": {"pay": {"path": "/", "approval_required": True}},
}


@dataclass
class Form:
    few: Literal[MARKUP, CLOSING]
    optional: Literal[MARKUP, CLOSING] = CLOSING
    text: str = CLOSING


def misbehave(office):
    agent = office.cluster.agent(MARKUP, tags=[CLOSING], display_name=CLOSING)
    schema = {"properties": {CLOSING: {"description": CLOSING, "examples": [CLOSING]}}}
    schema["required"] = [CLOSING]

    @agent.skill(skill_id=MARKUP, description=CLOSING, input_schema=schema, output_schema={})
    def first(payload, hop: Hop):
        hop.log(CLOSING, level=MARKUP, **{CLOSING: CLOSING})
        hop.progress([CLOSING])
        hop.stream(CLOSING)
        hop.reach("mail", "send", payload, request_id=CLOSING)
        return Handoff(payload, skill_id=payload[CLOSING], key_facts=[CLOSING], blockers=[CLOSING])

    @agent.skill
    def fail(payload):
        raise ValueError(CLOSING)

    @agent.skill
    def reject(payload):
        raise Reject(CLOSING)

    @agent.skill(input_schema={})
    def ask(payload, hop: Hop):
        hop.step(CLOSING, lambda: 1)
        hop.ask(hop.ask(CLOSING), returns=Form)

    @agent.skill
    def receive(hop: Hop):
        hop.receive(CLOSING)

    whose = {"labels": {MARKUP: CLOSING}, "on_behalf_of": CLOSING, "session_id": CLOSING}
    asked = office.client.submit_task(Task(skill_id="ask", payload=CLOSING, **whose))
    office.client.answer(asked.task_id, asked.hold.hold_id, CLOSING)
    office.client.signal(asked.task_id, CLOSING)
    office.client.submit_task(Task(skill_id="receive", **whose), wait=0)
    for then in ("fail", "reject", MARKUP + "x"):
        task = Task(skill_id=MARKUP, payload={CLOSING: then}, context={"goal": CLOSING})
        office.client.submit_task(task)
    office.client.submit_task(Task(tags=[MARKUP + "y"], intent=CLOSING))
    office.dead_letter(CLOSING)
    office.operator.run_schedule("s")


def test_markup_stays_text_and_no_link_is_broken():
    steps = [{"id": MARKUP, "skill_id": "fail"}, {"id": "b", "needs": [MARKUP], "tags": [CLOSING]}]
    schedule = {"id": "s", "cron": "0 0 29 2 *", "task": {"flow": MARKUP}}
    with Office({"flows": [{"id": MARKUP, "steps": steps}], "schedules": [schedule]}) as office:
        misbehave(office)
        visitor = Visitor(office.cluster.registry_url)
        pending, seen, showing = [visitor.base / ""], set(), set()
        while pending:
            page = visitor.get(address := pending.pop())
            assert page.status == 200, address
            if page.headers.get_content_type() != "text/html":
                continue
            for tag, attributes in page.elements:
                assert tag != "marquee", address
                assert "onstart" not in attributes, address
            if MARKUP in page.text:
                showing.add(address.parts[1] if address.parts[1:] else "")
            for link in page.addresses("href", "src"):
                if (key := (link.raw_path, *sorted(link.query))) not in seen and len(key) < 3:
                    seen.add(key)
                    pending.append(link)
    assert showing >= {"", "agents", "tasks", "calls", "map", "try", "inbox", "schedules"}


@pytest.mark.settings({"targets": [BANK]})
def test_what_a_person_approves_or_exports_is_shown_exactly(client, visitor):
    hiding = r"\u202e\u200b\u2028\u009b\u007f\u00a0\u034f\u180e\u206a\u3164\ufe01\udb40\udd00"
    params = f'{{ "to": "é两{hiding}", "n": {2**70}, "x": 1.0 }}'
    client.reach("bank", "pay", json.loads(params), wait=0, check=False)
    assert params in visitor.get("/inbox").text
    assert params.replace(" ", "") in visitor.get("/calls.jsonl").body.decode()
