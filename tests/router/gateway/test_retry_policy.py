"""Retry, breaker, fallback, default and dead letter."""

import asyncio
import time
from email.utils import formatdate
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.net.http import retry_after_sec
from agent_reach_hosting.settings.targets import Breaker, Retry
from agent_reach_router.gateway.breaker import Circuit
from agent_reach_router.gateway.retry_policy import backoff_sec
from tests.router.gateway.stage import BUSY, QUICK, hang_up, status
from tests.router.tasks.stage import silence, until


async def test_only_a_status_that_says_nothing_was_done_is_retried(gateway, outside):
    system = await outside(status(429), BUSY, {}, status(500), status(404))
    api = await gateway(system.target())

    call = await api.reach()
    assert [each["status"] for each in call["attempts"]] == [429, 503, 200]
    assert {each.headers["Idempotency-Key"] for each in system.seen} == {call["call_id"]}
    assert (await api.reach()).ending == (502, "unknown", "target_error")
    assert (await api.reach()).ending == (200, "delivered", None)
    assert len(system.seen) == 5


@pytest.mark.parametrize("loss", [hang_up, status(502), status(504)])
async def test_after_a_lost_reply_only_what_is_safe_is_sent_again(gateway, outside, loss):
    """aiohttp, left alone, would send GET, PUT and DELETE twice on a connection that it reuses."""
    system, backup = await outside(), await outside()
    api = await gateway(
        system.target(retry=QUICK, fallback="backup", default_result={}), backup.target("backup")
    )

    for action in ("create", "replace", "remove", "query", "search", "update"):
        system.answers, system.seen = [{}, loss], []
        await api.reach()  # leaves a connection to reuse
        call = await api.reach(action, {"id": 1})
        is_read, tries = action in ("query", "search"), 3 if action == "update" else 1
        expected = ("delivered", "backup", 3) if is_read else ("unknown", None, tries)
        assert (call["state"], call["served_by"], len(system.seen) - 1) == expected, action
    assert len(backup.seen) == 2


async def test_retry_after_is_obeyed_but_not_past_a_deadline(gateway, outside):
    system = await outside(status(429, Retry_After="20"))
    api = await gateway(
        system.target(retry=QUICK), system.target("hasty", retry={"max_elapsed_ms": 9000})
    )
    agent = await api.agents.add("work", silence)
    await api.tasks.start("work", timeout_sec=15)
    in_task = {"hop_token": (await agent.request())["hop_token"]}

    retry_forever = await api.reach(wait=0.2)
    assert retry_forever["state"] == "running" and retry_forever["attempt_count"] <= 1
    for options in ({"to": "hasty"}, in_task, in_task):  # the last sends a failed call again
        assert (await api.reach(wait=5, **options)).ending == (502, "failed", "target_error")
    assert len(system.seen) == 4


def test_retry_after_is_read_in_each_form():
    soon = time.time() + 100
    dates = [
        formatdate(soon, usegmt=True),
        time.strftime("%A, %d-%b-%y %H:%M:%S GMT", time.gmtime(soon)),
    ]
    for header in ("100", " 99.5", *dates):
        assert retry_after_sec(header) == pytest.approx(100, abs=30)
    assert [retry_after_sec(each) for each in ("-1", formatdate(0))] == [0, 0]
    assert {retry_after_sec(each) for each in ("", "soon", "nan", "inf")} == {None}


@given(st.integers(1, 99), st.integers())
def test_the_pause_doubles_and_is_jittered(tries, seed):
    pauses = {backoff_sec(Retry(backoff_ms=1000), tries, Random(seed + n)) for n in range(5)}
    assert len(pauses) > 1 and all(1 <= pause / 2 ** (tries - 1) <= 1.5 for pause in pauses)


def test_a_breaker_opens_on_a_run_of_failures_then_lets_one_probe_through():
    circuit = Circuit(Breaker(failures=2, cooldown_ms=10_000))
    for failed in (True, False, True):
        circuit.record(failed, now=0)
    assert circuit.lets_through(0)

    circuit.record(True, now=0)
    assert [circuit.lets_through(now) for now in (9, 10, 10)] == [False, True, False]
    circuit.record(True, now=11)
    assert [circuit.lets_through(now) for now in (20, 21)] == [False, True]
    circuit.record(False, now=21)
    assert [circuit.lets_through(21), circuit.lets_through(21)] == [True, True]


async def test_an_open_breaker_spares_its_target(gateway, outside):
    system = await outside(status(500))
    api = await gateway(system.target(breaker={"failures": 2}), system.target("unguarded"))

    codes = [(await api.reach())["error"]["code"] for _ in range(3)]
    assert (codes, len(system.seen)) == (["target_error", "target_error", "breaker_open"], 2)
    assert {(await api.reach(to="unguarded"))["error"]["code"] for _ in range(7)} == {codes[0]}
    shown = [await api.target(name) for name in ("tickets", "unguarded")]
    assert [(each["breaker"], each["recent_errors"]) for each in shown] == [
        ("open", 3),
        ("none", 7),
    ]


async def test_the_fallback_has_its_own_secret_and_limit_then_the_default_stands_in(
    gateway, outside
):
    system, backup = await outside(BUSY), await outside()
    api = await gateway(
        system.target(retry=QUICK, secret="one", fallback="backup", default_result={"ok": False}),
        backup.target("backup", secret="two", rate_limit="1/hour"),
    )

    first, second = await api.reach(params={"n": 1}), await api.reach()

    assert (first["state"], first["served_by"], first["attempt_count"]) == (
        "delivered",
        "backup",
        4,
    )
    assert [(e.json, e.headers["Authorization"]) for e in backup.seen] == [({"n": 1}, "Bearer two")]
    assert second.ending == (200, "degraded", "rate_limited")
    assert second["result"] == {"status": None, "data": {"ok": False}, "headers": {}}


async def test_an_operator_hears_of_dead_letters_and_retries_or_discards_them(gateway, outside):
    system, receiver = await outside(hang_up, BUSY, {}), await outside()
    hook = {"url": receiver.url, "secret": "s", "events": ["dead_letter"]}
    api = await gateway(system.target(redact=["pin"], retry={"max_attempts": 1}), webhooks=[hook])
    lost, failed = await api.reach(params={"pin": "4711"}), await api.reach(request_id="r")
    await until(lambda: len(receiver.seen) == 2)

    told = {each.json["data"]["state"]: each.json["data"] for each in receiver.seen}
    assert told["unknown"]["params"] == {"pin": "[redacted]"}
    assert told["failed"]["call_id"] == failed["call_id"]

    tries = await asyncio.gather(*(api.act(lost, "retry", note="not there") for _ in range(5)))
    assert sorted(each.status for each in tries) == [200, 409, 409, 409, 409]
    assert system.seen[2].json == {"pin": "4711"}
    assert system.seen[2].headers["Idempotency-Key"] == lost["call_id"]
    [signed] = (await api.get(lost))["interventions"]
    assert (signed["action"], signed["by"], signed["note"]) == ("retry", "anonymous", "not there")

    await api.act(failed, "discard")
    assert (await api.reach(request_id="r")).ending == (410, "discarded", "discarded")
    assert (await api.act(failed, "retry")).problem == (409, "wrong_state")
    assert len(system.seen) == 3
