"""Questions and their forms, steps and waits in the waterfall, and sessions."""

from dataclasses import dataclass

import pytest

from agent_reach import Hop, InvalidRequest, Task
from agent_reach.testing import Cluster
from agent_reach_registry.console.answer_form import answer_in, controls
from benchmarks.office import token_of
from benchmarks.processes import wait_until
from tests.cli.conftest import target
from tests.registry.console.visitor import Visitor

__all__ = ["target"]

TEXT, NULL = {"type": "string"}, {"type": "null"}
FLAT = {
    "properties": {
        "csrf": {"$ref": "#/$defs/count"},
        "note": TEXT,
        "hello": TEXT | {"default": "Hi"},
        "owner": {"anyOf": [TEXT, NULL]},
        "card": TEXT | {"default": "no. [redacted]"},
    },
    "required": ["csrf", "owner"],
    "$defs": {"count": {"type": "integer"}},
}


@pytest.mark.parametrize(
    ("schema", "typed", "answer"),
    [
        (TEXT, [" 12\r\nnull"], " 12\nnull"),
        ({"type": "integer"}, [f" {2**70 + 1} "], 2**70 + 1),
        ({"type": ["number", "null"]}, [""], None),
        ({"type": "boolean"}, ["false"], False),
        ({"enum": [1, "1"]}, ['"1"'], "1"),
        (True, ['{"a": [1]}'], {"a": [1]}),
        ({"properties": {"a": TEXT}, "required": ["b"]}, ['{"b": 1}'], {"b": 1}),
        (FLAT, ["0"], {"csrf": 0, "hello": "Hi", "owner": None}),
        (FLAT, ["1", "", "", "kim"], {"csrf": 1, "hello": "", "owner": "kim"}),
    ],
)
def test_what_is_typed_becomes_a_value_of_its_type(schema, typed, answer):
    form = {each.name: each.initial for each in controls(schema)}
    assert answer_in(form | dict(zip(form, typed, strict=False)), schema, 9) == answer


@pytest.mark.parametrize(
    ("schema", "typed", "fault"),
    [(TEXT, " ", "is needed"), ({"type": "number"}, "nan", "not a number"), ({}, "{", "JSON")],
)
def test_what_is_no_value_is_refused(schema, typed, fault):
    with pytest.raises(InvalidRequest, match=fault):
        answer_in({"answer": typed}, schema, 9)


@pytest.mark.journals("sqlite", "postgres")
def test_a_task_shows_its_steps_suspensions_and_waits(cluster, client, visitor):
    @cluster.agent().skill(suspend_after_sec=0)
    def work(hop: Hop):
        for number in range(35):
            hop.step(f"row-{number}", lambda: None)
        hop.receive(hop.ask("Wait for what?"))

    def is_suspended(times):
        return [each.status for each in client.get_task("t").attempts] == ["suspended"] * times

    client.submit_task(Task(task_id="t", skill_id="work", labels={"tenant": "acme"}))
    wait_until(lambda: is_suspended(1))
    asked = visitor.get("/tasks/t")
    visitor.press(asked, "answer", answer="paid")
    assert visitor.press(asked, "answer", answer="late").status == 409
    client.signal("t", "other")
    wait_until(lambda: is_suspended(2))

    page = visitor.get("/tasks/t")
    for words in (
        *("5 steps row-0 … row-4 done", "step row-34 done", "· resumed"),
        *("25 steps row-0 … row-24 replayed", "step row-34 replayed", "anonymous answered paid"),
        *("other, from anonymous", "Waiting for the signal paid", "gives up in 29 d"),
    ):
        assert words in page.text
    links = {
        each.query.get("only") or each.query.get("label"): each for each in page.addresses("href")
    }
    assert visitor.get(links["steps"]).text.count("step replayed") == 35
    assert visitor.get(links["tenant:acme"]).ids("task-") == ["t"]


def test_a_conversation_has_the_turns_of_one_caller_and_end_user(office, operator):
    agent = office.cluster.agent("mailer", token=token_of("mailer"))

    @agent.skill
    def city(hop: Hop):
        return hop.ask("Which city?")

    @agent.skill
    def chat(text: str, hop: Hop):
        return f"Off to {hop.delegate(Task(skill_id='city')).output}" if "trip" in text else "Hello"

    def say(task_id, text, client=office.client, user=None):
        where = {"session_id": "s", "on_behalf_of": user}
        return client.submit_task(
            Task(task_id=task_id, skill_id="chat", payload={"text": text}, **where)
        )

    say("one", "Good day")
    say("other-caller", "Psst", client=office.operator)
    say("other-user", "Psst", user="kim")
    say("two", "Book a trip")
    operator.press(operator.get("/tasks/one/session"), "answer", answer="Lisbon")
    office.client.wait("two")

    page = operator.get("/tasks/one/session")
    assert page.ids("turn-") == ["one", "two"]
    said = ["Good day", "Hello", "Book a trip", "Which city?", "by on-call", "Off to Lisbon"]
    assert sorted(said, key=page.text.index) == said


@dataclass
class Payment:
    card: str


def test_a_question_keeps_what_a_target_redacts_from_the_tasks_above_it(target):
    card = "4111-1111-1111"
    bank = {"id": "bank", "base_url": f"http://127.0.0.1:{target.server_port}", "redact": ["card"]}
    steps = [
        {"id": "check", "call": {"target": "bank", "action": "check", "params": "input"}},
        {"id": "confirm", "needs": ["check"], "skill_id": "confirm", "payload": "input"},
    ]
    settings = {"targets": [bank | {"actions": {"check": {"path": "/"}}}]}
    with Cluster(settings | {"flows": [{"id": "pay", "steps": steps}]}) as cluster:
        agent, client, visitor = cluster.agent(), cluster.client(), Visitor(cluster.registry_url)

        @agent.skill
        def confirm(card: str, hop: Hop):
            return len(hop.ask(f"Is {card} right?", returns=Payment).card)

        @agent.skill
        def shop(hop: Hop):
            return hop.delegate(Task(flow="pay", payload={"card": card})).state

        client.submit_task(Task(task_id="t", skill_id="shop", session_id="s"))
        pages = [visitor.get(each) for each in ("/inbox", "/tasks", "/tasks/t", "/tasks/t/session")]
        assert all("Is [redacted] right?" in each.text for each in pages)
        visitor.press(pages[0], "answer", **{"answer-0": card})
        assert client.wait("t").output == "succeeded"

        pages += [visitor.get(f"/tasks/t/{each}") for each in ("session", "timeline")]
        assert [each.url.path for each in pages if card in each.text] == []
