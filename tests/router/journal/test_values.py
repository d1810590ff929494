"""Large values are stored once, and come back as they were."""

import contextlib
import json
import sqlite3
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Struct

from agent_reach.protocol import codec
from agent_reach_router.journal import values
from tests.router.flows.stage import step
from tests.router.gateway.stage import hang_up
from tests.router.tasks.stage import done, failed, handoff, until

LARGE = "x" * 5000
texts = st.text(max_size=3) | st.sampled_from([LARGE, "y" * 1025, f"\0{'0' * 32} 1\0"])
anything = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
    max_leaves=20,
)


class Document(Struct):
    value: Any
    parts: list["Document"] = []


def filled(document, rows):
    script, answer = values.read_one("holder", document), None
    try:
        while True:
            _, (_, digests) = script.send(answer)
            answer = [(digest, data) for _, digest, data in rows if digest in digests]
    except StopIteration as end:
        return end.value


@given(anything, anything)
def test_a_document_reads_as_it_was_and_its_next_revision_adds_nothing(first, second):
    document, encoder = Document(first, [Document(second), Document(first)]), values.Values()
    stored, rows = encoder.encode(document), encoder.take_unsaved("holder")

    assert filled(stored, rows) == codec.to_json(document)
    assert len({digest for _, digest, _ in rows}) == len(rows)
    assert (encoder.encode(document), encoder.take_unsaved("holder")) == (stored, [])
    assert json.loads(values.outline(stored))["parts"][1]["parts"] == []


def copies(tmp_path, text):
    with contextlib.closing(sqlite3.connect(tmp_path / "journal.sqlite")) as journal:
        tables = journal.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        rows = [journal.execute(f"SELECT * FROM {table}").fetchall() for (table,) in tables]
    return repr(rows).count(text)


@pytest.mark.journals("sqlite")
async def test_a_value_that_every_hop_passes_on_is_stored_once(site, tmp_path):
    api = await site(step("unused"), data_dir=str(tmp_path))

    def pass_on(request):
        output = request["payload"] | {"hop": request["hop"]}
        facts = {"collected": {"key_facts": [LARGE]}}
        return done(output) if request["hop"] == 6 else handoff("again", output, facts)

    await api.agents.add("again", pass_on)
    record = await api.run("again", payload={"text": LARGE})

    assert record["output"] == {"text": LARGE, "hop": 6}
    assert await api.get(record["task_id"]) == record
    assert (await api.ok("GET", ""))["items"] == [record]
    [first, *_] = await api.events(record["task_id"], "handoff")
    assert LARGE in json.dumps(first["data"]["context_change"])
    assert copies(tmp_path, LARGE) == 1


async def test_large_values_come_through_a_hold_a_retry_and_a_flow(site, outside):
    system = await outside({"reply": LARGE})
    pay = {"target": "tickets", "action": "pay", "params": "{text: input}"}
    steps = step("pay", call=pay), step("each", "pay", for_each="[steps.pay.reply, input]")
    api = await site(*steps, targets=[system.target()])
    await api.agents.add("each", failed(False), lambda request: done(request["payload"]))
    held = await api.run(flow="plan", payload="y" * 5000)
    assert held["holds"][0]["pending"]["body"] == {"text": "y" * 5000}

    await api.decide(held, "approve")
    assert (await api.final(held["task_id"]))["state"] == "failed"
    retry = await api.act(held["task_id"], "retry")

    assert (retry["output"], len(system.seen)) == ([LARGE, "y" * 5000], 1)
    assert (await api.get(held["task_id"]))["request"]["payload"] == "y" * 5000


@pytest.mark.journals("sqlite")
async def test_a_large_secret_goes_with_the_body_that_held_it(gateway, outside, tmp_path):
    system = await outside(hang_up, {})
    api = await gateway(system.target(redact=["key"]), data_dir=str(tmp_path))
    dead = await api.reach(params={"key": LARGE})
    assert copies(tmp_path, LARGE) == 1

    assert (await api.act(dead, "retry"))["state"] == "delivered"
    assert (system.seen[1].json, copies(tmp_path, LARGE)) == ({"key": LARGE}, 0)


@pytest.mark.journals("sqlite")
async def test_large_values_go_with_the_last_record_of_their_holder(site, outside, tmp_path):
    system, days = await outside({"reply": LARGE}), 0.5 / 86400
    router = {"retention_days": {"tasks": days, "calls": days}}
    steps = step("echo"), step("call", "echo", call={"target": "tickets", "action": "create"})
    api = await site(*steps, targets=[system.target()], router=router, data_dir=str(tmp_path))
    await api.agents.add("echo")
    await api.run("nobody", task_id="kept", payload="y" * 5000, on_unrouted="needs_human")

    assert (await api.run(flow="plan", payload=LARGE))["output"] == {"reply": LARGE}

    await until(lambda: copies(tmp_path, LARGE) == 0)
    assert (await api.get("kept"))["hold"]["pending"]["payload"] == "y" * 5000
