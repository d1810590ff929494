"""A handler that is run from the top gets each answer and signal where it belongs."""

import asyncio
import time
from datetime import date, datetime, timedelta

import pytest
from pydantic import BaseModel, field_validator

from agent_reach import Hop, InvalidRequest, Task
from benchmarks.processes import wait_until


def answer(client, held, value):
    client.answer(held.task_id, held.hold.hold_id, value)
    return client.submit_task(held.request)


def begin(client):
    return client.submit_task(Task(skill_id="work", task_id="t"))


@pytest.fixture
def skill(cluster):
    return cluster.agent().skill("work", suspend_after_sec=0)


def test_branches_that_ask_alike_keep_their_answers_in_another_order(skill, client):
    @skill
    async def work(hop: Hop):
        async def book(what, sec):
            await hop.astep(what, asyncio.sleep, sec)
            return await hop.areceive("booked")

        return await asyncio.gather(book("flight", 0.3), book("hotel", 0))

    task_id = client.submit_task(Task(skill_id="work"), wait=0).task_id
    client.signal(task_id, "booked", "for the hotel")
    wait_until(lambda: [each.status for each in client.get_task(task_id).attempts] == ["suspended"])
    client.signal(task_id, "booked", "for the flight")

    assert client.wait(task_id).output == ["for the flight", "for the hotel"]


@pytest.mark.parametrize("first_in_a_branch", [True, False])
def test_a_step_keeps_its_answer_in_a_branch_or_out_of_one(cluster, client, first_in_a_branch):
    @cluster.agent().skill
    async def work(hop: Hop):
        async def choose():
            plan = await hop.aask("Which plan?")
            if hop.attempt == 1:
                raise RuntimeError("the model is overloaded")
            return plan

        step = hop.astep("choose", choose)
        is_branch = (hop.attempt == 1) == first_in_a_branch
        return await (asyncio.create_task(step) if is_branch else step)

    done = answer(client, begin(client), "team")

    assert (done.output, len(done.attempts)) == ("team", 2)


def test_a_key_in_a_loop_finds_each_round_again(skill, client):
    @skill
    def work(hop: Hop):
        return [hop.ask(f"At {time.time()}?", key="next") for _ in range(2)]

    assert answer(client, answer(client, begin(client), "a"), "b").output == ["a", "b"]


def test_an_answer_given_after_a_failed_step_does_not_cover_its_success(skill, client):
    def quote(attempt):
        return 900 // (attempt - 1)

    @skill
    def work(hop: Hop):
        try:
            price = hop.step("quote", quote, min(hop.attempt, 2))
        except ZeroDivisionError:
            price = 50
        return [price, hop.ask(f"Pay {price}?", returns=bool, key="pay")]

    held = begin(client)
    wait_until(lambda: client.get_task("t").attempts[-1].status == "suspended")
    again = answer(client, held, True)
    assert again.hold.pending["question"] == "Pay 900?"
    assert answer(client, again, False).output == [900, False]


class Stay(BaseModel):
    arrives: datetime
    leaves: date

    @field_validator("leaves")
    @classmethod
    def not_on_the_first(cls, day):
        assert day.day != 1, "closed on the first"
        return day


def test_an_answer_that_does_not_fit_never_ends_the_task(skill, client):
    @skill
    def work(hop: Hop):
        return hop.ask("When?", returns=Stay).leaves.day

    held, stay = begin(client), {"arrives": "2030-01-01T15:00:00"}
    with pytest.raises(InvalidRequest, match="leaves"):
        answer(client, held, stay | {"leaves": "next Friday"})
    again = answer(client, held, stay | {"leaves": "2030-02-01"})
    assert "closed on the first" in again.hold.pending["question"]
    assert answer(client, again, stay | {"leaves": "2030-02-02"}).output == 2


def test_a_signal_that_does_not_fit_is_skipped_with_a_warning(skill, client):
    @skill
    def work(hop: Hop):
        return hop.receive("paid", returns=int)

    task_id = client.submit_task(Task(skill_id="work"), wait=0).task_id
    for data in ("a lot", 7):
        client.signal(task_id, "paid", data)

    assert client.wait(task_id).output == 7
    logged = [each.data for each in client.events(task_id) if each.type == "log"]
    assert "does not fit" in logged[0]["message"]


@pytest.mark.settings({"router": {"task_timeout_sec": 2}})
def test_being_run_from_the_top_does_not_use_up_the_default_deadline(skill, client):
    @skill
    def work(hop: Hop):
        time.sleep(0.6)
        for _ in range(4):
            hop.sleep(timedelta(seconds=0.2))

    assert begin(client).state == "succeeded"
