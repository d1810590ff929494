"""What only a FakeHop does."""

import asyncio
import contextlib
import random
import subprocess
import sys

import jsonschema
import pytest

from agent_reach import AgentRuntime, Fail, File, Hop, Reject, Task, current_hop
from agent_reach.testing import FakeHop, NotScripted
from agent_reach.testing.schema_check import first_fault
from tests.sdk.test_distribution import WITHOUT_SERVICES


@pytest.mark.parametrize(
    ("ask", "advice"),
    [
        (lambda hop: hop.ask("Why?"), "answers={'Why?': ...}"),
        (lambda hop: [hop.ask("Plan?") for _ in "12"], "used up"),
        (lambda hop: hop.ask("Plan?", returns=int), "would refuse '5'"),
        (lambda hop: hop.receive("paid"), "signals={'paid': ...}"),
        (lambda hop: hop.delegate(Task(tags=["sum"])), "subtasks={'sum': ...}"),
        (lambda hop: hop.reach("shop", "by"), "`calls` has 'shop:buy'"),
        (lambda hop: hop.reach("shop", "buy"), "has raised KeyError"),
        (lambda hop: hop.model("llm"), "models={'llm': ...}"),
        (lambda hop: hop.mcp(), "mcp_url="),
        (lambda hop: hop.download("file-" + "0" * 32), "no file"),
    ],
)
def test_what_is_not_scripted_fails_the_test_whatever_the_handler_catches(ask, advice):
    def swallows(hop: Hop):
        with contextlib.suppress(BaseException):
            ask(hop)

    hop = FakeHop(answers={"Plan?": "5"}, calls={"shop:buy": lambda params: params["item"]})

    with pytest.raises(NotScripted) as raised:
        hop.run(swallows)

    assert advice in str(raised.value)


def test_a_handler_that_polls_for_ever_is_stopped(monkeypatch):
    monkeypatch.setattr("agent_reach.testing.scripted_router._MAX_REQUESTS", 50)

    async def polls(hop: Hop):
        while True:
            with contextlib.suppress(Exception):
                await hop.asleep(60)

    with pytest.raises(NotScripted, match="in a loop"):
        FakeHop().run(polls)


def test_it_records_waits_and_spends_no_time_on_them():
    def patient(hop: Hop):
        hop.sleep(86400 * 365)
        hop.stream("a")
        hop.stream("b")
        return hop.receive("go"), hop.step("costly", pytest.fail, returns=set[int])

    hop = FakeHop(signals={"go": None}, steps={"costly": [1]})

    assert hop.run(patient) == (None, {1})
    assert (hop.sleeps, hop.awaited_signals, hop.streamed) == ([86400 * 365], ["go"], "ab")


def test_run_raises_what_the_handler_raised():
    def refuses(text: str):
        raise Reject("not mine", tags=["other"])

    with pytest.raises(Reject) as raised:
        FakeHop().run(refuses, {"text": ""})
    assert raised.value.tags == ["other"]
    with pytest.raises(Fail, match="/text: expected string"):
        FakeHop().run(refuses, {"text": 1})
    with pytest.raises(pytest.fail.Exception):
        FakeHop().run(lambda: pytest.fail("inside"))


async def test_a_handler_can_be_called_with_it_directly():
    def plain(hop: Hop):
        return hop.step("ask", hop.ask, "Plan?", returns=str)

    async def awaits(hop: Hop):
        return await hop.astep("ask", hop.aask, "Plan?", returns=str)

    assert plain(FakeHop(answers={"Plan?": "a"})) == "a"
    assert await awaits(FakeHop(answers={"Plan?": "b"})) == "b"


async def test_arun_shares_the_tests_loop_and_leaves_no_current_hop():
    async def where():
        return asyncio.get_running_loop() is loop

    loop, hop = asyncio.get_running_loop(), FakeHop()

    assert await hop.arun(where) is True
    with pytest.raises(LookupError):
        current_hop()
    with pytest.raises(RuntimeError, match="next_attempt"):
        await hop.arun(where)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(FakeHop().arun(asyncio.Event().wait), 0.01)


def test_a_skills_own_id_and_schemas_count():
    agent = AgentRuntime("a")

    @agent.skill("named", input_schema={"type": "array"})
    def whole(items, hop):
        return [hop.skill_id, *items]

    assert FakeHop().run(whole, [1]) == ["named", 1]
    with pytest.raises(Fail, match="expected array"):
        FakeHop().run(whole, {})


def test_a_file_for_the_payload_is_uploaded_first():
    def shout(file: File, hop: Hop) -> File:
        return hop.upload(hop.download(file).upper())

    hop = FakeHop()

    assert hop.files[hop.run(shout, {"file": hop.upload(b"hi")})] == b"HI"


def test_a_subtask_can_be_another_handler_and_the_next_attempt_has_the_payload():
    def total(text: str, hop: Hop):
        return hop.delegate(Task(tags=["count"], payload={"text": hop.payload.pop("text")})).output

    hop = FakeHop(subtasks={"count": lambda it: FakeHop().run(lambda text: len(text), it.payload)})

    assert hop.run(total, {"text": "abc"}) == hop.next_attempt().run(total) == 3
    assert len(hop.subtasks) == 1


def test_a_misspelt_argument_is_refused():
    with pytest.raises(TypeError, match="'answer'"):
        FakeHop(answer={})


def test_it_needs_no_services():
    use = "print(agent_reach.testing.FakeHop(answers={'?': 'a'}).run(lambda hop: hop.ask('?')))"

    shown = subprocess.check_output([sys.executable, "-c", WITHOUT_SERVICES + use], text=True)

    assert shown == "imported\na\n"


def test_its_check_of_a_schema_agrees_with_a_validators():
    pick = random.Random(1).choice
    types = ["null", "boolean", "integer", "number", "string", "array", "object"]

    def value(depth=2):
        plain = [None, True, 0, 1, 1.0, 2.5, "", "1", "ab"]
        if depth and pick([0, 1]):
            return pick([[], [value(depth - 1), value(0)], {pick("ab"): value(depth - 1)}])
        return pick(plain)

    def schema(depth=2):
        below = (lambda: schema(depth - 1)) if depth else (lambda: pick([True, False]))
        sizes = [side + what for side in ("min", "max") for what in ("Length", "Items")]
        keywords = [
            lambda: {"type": pick([pick(types), types[:3]])},
            lambda: pick([{"enum": [value(0), value(0)]}, {"const": value(0)}]),
            lambda: {pick(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): 1},
            lambda: {pick([*sizes, "minProperties", "maxProperties"]): 1},
            lambda: pick([{"pattern": "^a"}, {"required": ["a"]}, {"$ref": "#/$defs/a~1b"}]),
            lambda: {pick(["anyOf", "allOf", "prefixItems"]): [below(), below()]},
            lambda: {"properties": {"a": below()}, "additionalProperties": below()},
            lambda: {"items": below()},
        ]
        return pick(keywords)() | pick(keywords)()

    for _ in range(3000):
        document, given = schema() | {"$defs": {"a/b": {"type": "integer"}}}, value()
        is_valid = jsonschema.Draft202012Validator(document).is_valid(given)
        assert (first_fault(given, document) is None) == is_valid, (given, document)


def test_a_question_is_scripted_by_its_key_or_its_text():
    def work(hop: Hop):
        return [hop.ask(f"Pay {random.random()}?", key="pay"), hop.ask("Why?", key="why")]

    assert FakeHop(answers={"pay": "yes", "Why?": "so"}).run(work) == ["yes", "so"]
    with pytest.raises(NotScripted, match="'pay': "):
        FakeHop().run(work)


def test_a_script_that_is_no_dict_is_refused_by_name():
    with pytest.raises(TypeError, match="`answers` must be a dict"):
        FakeHop(answers=lambda question: True)
