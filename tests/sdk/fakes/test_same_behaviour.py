"""One suite, for a FakeHop and for the real services, so that the fake cannot drift."""

import ast
import asyncio
import io
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Annotated, Literal

import pytest
from msgspec import Meta
from pydantic import AfterValidator

from agent_reach import CallError, Fail, Handoff, Hop, InvalidRequest, Task, current_hop
from agent_reach.testing import FakeHop, Reply
from tests.sdk.fakes.worlds import Seen, with_a_fake, with_services


@pytest.fixture(params=[with_a_fake, with_services])
def run(request):
    return request.param


@dataclass
class Order:
    item: str
    due: date


ORDER = {"item": "tea", "due": "2030-01-02"}


def test_the_suite_uses_all_that_a_hop_has():
    tree = ast.parse(Path(__file__).read_bytes())
    used = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "hop"
    }
    real = Hop(FakeHop()._request, *[None] * 5, loop=object())

    assert {name for name in {*dir(Hop), *vars(real)} if name[0] != "_"} - used == set()


def test_the_payload_and_the_output_are_converted_by_the_hints(run):
    def postpone(order: Order, days: int = 1) -> Order:
        return {"item": order.item, "due": order.due + timedelta(days), "secret": 1}

    assert run(postpone, {"order": ORDER, "other": 1}) == Seen(ORDER | {"due": "2030-01-03"})


@pytest.mark.parametrize("payload", [{"count": "5"}, {"count": 0}, {"count": 3}, {"cont": 2}])
def test_a_payload_that_does_not_fit_is_refused(run, payload):
    def take(count: Annotated[int, Meta(gt=0), AfterValidator(even)]):
        return count

    assert run(take, payload) == Seen(error="invalid_payload")


def even(number):
    if number % 2:
        raise ValueError("odd")
    return number


@pytest.mark.parametrize("output", ["5", -1, None, object()])
def test_an_output_that_does_not_fit_fails(run, output):
    def give() -> Annotated[int, Meta(ge=0)]:
        return output

    assert run(give) == Seen(error="invalid_output")


@pytest.mark.parametrize(
    ("error", "code"), [(Fail("no", code="empty"), "empty"), (KeyError("x"), "handler_error")]
)
def test_an_exception_gives_its_code(run, error, code):
    async def throw():
        raise error

    assert run(throw) == Seen(error=code)


def test_a_handoffs_output_is_converted_too(run):
    def pass_on() -> Handoff[Order]:
        return Handoff(Order("tea", date(2030, 1, 2)), skill_id="next")

    assert run(pass_on) == Seen(ORDER)


@pytest.mark.parametrize("handoff", [Handoff(1), Handoff(tags=["next"])])
def test_a_handoff_needs_an_addressee_and_something_to_send(run, handoff):
    def pass_on():
        return handoff

    assert run(pass_on) == Seen(error="invalid_handoff")


@pytest.mark.parametrize(
    ("context", "code"),
    [
        ({"collected": {"key_facts": "one"}}, "invalid_context"),
        ({"goal": "x" * 300_000}, "context_too_large"),
    ],
)
def test_a_handoffs_context_is_checked(run, context, code):
    def pass_on():
        return Handoff(1, skill_id="next", context=context)

    assert run(pass_on) == Seen(error=code)


def test_an_output_or_a_step_may_be_too_large(run):
    def write():
        return "x" * 5_000_000

    def remember(hop: Hop):
        try:
            return hop.step("write", write)
        except Exception as error:
            return type(error).__name__

    assert run(write) == Seen(error="output_too_large")
    assert run(remember) == Seen("InvalidRequest")


def test_a_hop_has_the_fields_of_its_task(run):
    def look(hop: Hop):
        assert current_hop() is hop
        assert hop.instance_id and hop.hop_token and isinstance(hop.caller_id, str)
        assert hop.timeout_sec is None or hop.timeout_sec > 0
        return [
            [hop.task_id, hop.root_task_id, hop.hop, hop.attempt, hop.skill_id, hop.intent],
            [hop.payload, hop.task_payload, hop.previous, hop.rejections, hop.cancelled],
            [hop.labels, hop.on_behalf_of, hop.session_id, len(hop.traceparent), hop.history],
            hop.context,
        ]

    turn = {"task_id": "t0", "payload": {"say": "hi"}, "output": "hello"}
    fields = {"labels": {"a": "b"}, "on_behalf_of": "kim", "session_id": "s", "history": [turn]}
    context = {"goal": "tea", "collected": {"key_facts": [1]}, "mine": 2}

    seen = run(look, {"n": 1}, task_id="t1", intent="look", context=context, **fields)

    lists = {"source_links": [], "user_preferences": [], "already_done": [], "blockers": []}
    assert seen.output == [
        ["t1", "t1", 1, 1, "look", "look"],
        [{"n": 1}, None, [], [], False],
        [{"a": "b"}, "kim", "s", 55, [turn | {"state": "succeeded", "calls": []}]],
        context
        | {"task_id": "t1", "current_state": None, "next_expected_steps": [], "constraints": {}}
        | {"approval_required": False, "collected": {"key_facts": [1], **lists}},
    ]


def test_notes_are_recorded_as_json(run):
    def chatter(hop: Hop):
        hop.progress({"by": date(2030, 1, 2)})
        hop.stream("Hello")
        hop.log("careful", level="warning", left=2)
        hop.add_usage(input_tokens=3, cost=0.1)
        with pytest.raises(InvalidRequest):
            hop.add_usage(input_tokens=-1)

    assert run(chatter) == Seen(
        notes=[
            ("progress", {"by": "2030-01-02"}),
            ("text", "Hello"),
            ("log", {"level": "warning", "message": "careful", "left": 2}),
        ]
    )


def test_a_model_and_tools_are_reached_with_the_hops_token(run):
    def configure(hop: Hop):
        model, tools = hop.model("llm"), hop.mcp()
        assert tools["headers"] == {"Authorization": f"Bearer {model['api_key']}"}
        return [*model, *tools]

    assert run(configure).output == ["base_url", "api_key", "url", "headers"]


def test_a_step_runs_once_and_gives_its_hinted_type(run):
    ran = []

    def fetch(item) -> Order:
        ran.append(item)
        return ORDER

    def twice(hop: Hop):
        order = hop.step("fetch", fetch, "tea")
        assert hop.attempt == 2
        return order.due.year

    assert (run(twice), ran) == (Seen(2030, steps=["fetch"]), ["tea"])


@pytest.mark.parametrize(
    ("name", "result", "code"), [("a", 1, "step_name_reused"), ("b", io, "invalid_step_result")]
)
def test_a_step_that_cannot_be_kept_fails_the_task(run, name, result, code):
    async def keep(hop: Hop):
        await hop.astep("a", int)
        await hop.astep(name, lambda: result)

    assert run(keep) == Seen(error=code, steps=["a"])


def test_answers_and_signals_have_their_types_and_are_replayed(run):
    def wait(hop: Hop):
        plan = hop.ask("Plan?", returns=Literal["team", "solo"])
        orders = [hop.receive("order", returns=Order) for _ in range(2)]
        hop.sleep(timedelta(milliseconds=10))
        assert hop.attempt == 2
        return [plan, *(each.item for each in orders)]

    orders = iter([ORDER, ORDER | {"item": "jam"}])

    seen = run(wait, answers={"Plan?": "team"}, signals={"order": orders})

    assert seen == Seen(["team", "tea", "jam"], questions=["Plan?"])


def test_a_question_is_put_again_and_a_signal_skipped_if_they_do_not_fit(run):
    async def picky(hop: Hop):
        number = await hop.aask("Even?", returns=Annotated[int, AfterValidator(even)])
        await hop.asleep(0)
        return [number, await hop.areceive("day", returns=date)]

    seen = run(picky, answers={"Even?": iter([1, 2])}, signals={"day": iter([[], "2030-01-02"])})

    assert seen.output == [2, "2030-01-02"]
    assert ["did not fit" in each for each in seen.questions] == [False, True]
    assert [data["level"] for _, data in seen.notes] == ["warning"]


def test_a_wait_can_time_out(run):
    def impatient(hop: Hop):
        with pytest.raises(TimeoutError):
            hop.receive("never", timeout_sec=0.01)
        hop.ask("There?", timeout_sec=0.01)

    seen = run(impatient, answers={"There?": TimeoutError}, signals={"never": TimeoutError})

    assert seen.error == "wait_timeout"


def test_a_blocking_method_is_refused_in_an_async_handler(run):
    async def blocks(hop: Hop):
        with pytest.raises(RuntimeError, match=r"await hop\.asleep"):
            hop.sleep(0)
        return "refused"

    assert run(blocks) == Seen("refused")


def test_subtasks_give_records_and_are_joined_by_a_retry(run):
    async def fan_out(hop: Hop):
        tasks = [Task(skill_id="double", payload=[n]) for n in (1, 2, 2)]
        records = await asyncio.gather(*map(hop.adelegate, tasks))
        assert hop.attempt == 2
        assert {each.parent_task_id for each in records} == {hop.task_id}
        return [each.output_as(list[int]) for each in records]

    seen = run(fan_out, subtasks={"double": lambda task: task.payload * 2})

    assert (seen.output, sorted(seen.subtasks)) == ([[1, 1], [2, 2], [2, 2]], [[1], [2], [2]])


def test_a_failed_subtask_is_a_record_and_a_key_is_for_one_content(run):
    def careful(hop: Hop):
        failed = hop.delegate(Task(skill_id="broken", payload=[1]), key="k")
        other = Task(skill_id="broken", payload=[2])
        with pytest.raises(InvalidRequest) as refusal:
            hop.delegate(other, key="k")
        assert hop.delegate(other, key="k", check=False).task_id == failed.task_id
        return [failed.state, failed.error.code, failed.output, refusal.value.code]

    seen = run(careful, subtasks={"broken": Fail("no", code="nope")})

    assert seen == Seen(["failed", "nope", None, "key_reused"], subtasks=[[1]])


def test_a_failed_subtask_that_failed_its_parent_is_run_again(run):
    def hopeful(hop: Hop):
        record = hop.delegate(Task(skill_id="flaky", payload=[1]))
        assert record.state == "succeeded"
        return record.output_as(int)

    assert run(hopeful, subtasks={"flaky": iter([Fail("no"), 7])}) == Seen(7, subtasks=[[1], [1]])


def test_a_named_call_is_sent_once_however_a_retry_words_it(run):
    def buy(hop: Hop):
        call = hop.reach("shop", "buy", {"try": hop.attempt}, request_id="order-1")
        assert hop.attempt == 2
        with pytest.raises(CallError) as refusal:
            hop.reach("shop", "buy", {"try": 3}, request_id="order-1")
        return [call.state, call.data, call.deduplicated, refusal.value.code]

    seen = run(buy, calls={"shop:buy": lambda params: params})

    assert seen.output == ["delivered", {"try": 1}, True, "request_id_reused"]
    assert seen.calls == [("shop:buy", {"try": 1})]


def test_the_same_call_is_sent_once_and_the_same_read_each_time(run):
    async def poll(hop: Hop):
        actions = "buy", "buy", "stock", "stock"
        return [(await hop.areach("shop", action)).data for action in actions]

    seen = run(poll, calls={"shop:buy": iter([1, 2])}, reads={"shop:stock": iter([3, 4])})

    assert seen.output == [1, 1, 3, 4]


@pytest.mark.parametrize(
    ("action", "reply", "expected"),
    [
        ("buy", Reply({"no": 1}, 404), ["delivered", "target_refused", 404, False, {"no": 1}]),
        ("buy", Reply(status=500), ["unknown", "target_error", 502, False, None]),
        ("buy", Reply(status=429), ["failed", "target_error", 502, True, None]),
        ("buy", TimeoutError, ["unknown", "read_timeout", 502, False, None]),
        ("stock", Reply(status=500), ["failed", "target_error", 502, True, None]),
    ],
)
def test_a_call_that_goes_wrong_raises(run, action, reply, expected):
    def call(hop: Hop):
        with pytest.raises(CallError) as raised:
            hop.reach("shop", action)
        error = raised.value
        return [error.call.state, error.code, error.status, error.may_pass, error.call.data]

    seen = run(call, calls={"shop:buy": reply}, reads={"shop:stock": reply})

    assert seen.output == expected


def test_files_come_back_as_they_went(run, tmp_path):
    def store(hop: Hop):
        file = hop.upload(b"a,b", name="å b.csv")
        assert hop.upload(io.BytesIO(b"a,b"), name="å b.csv") == file
        assert hop.download(file, tmp_path).read_bytes() == hop.download(file.id)
        return [file.name, file.media_type, file.size, hop.download(file).decode()]

    async def astore(hop: Hop):
        return len(await hop.adownload(await hop.aupload(b"")))

    assert run(store).output == ["å b.csv", "text/csv", 3, "a,b"]
    assert run(astore).output == 0
