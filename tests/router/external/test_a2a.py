import asyncio

import pytest
from a2a.helpers import get_message_text
from starlette.responses import Response

from tests.router.external.servers import Planner, a2a_app, card_of, until


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"version": "0.3.0"},
        {"version": "0.2.5"},
        {"version": "1.0.0"},  # claimed by a card of the old shape
        {"binding": "HTTP+JSON"},
        {"streaming": False},
        {"version": "0.3.0", "streaming": False},
    ],
    ids=str,
)
async def test_an_agent_is_listed_and_does_a_task(fleet, start_planner, options):
    planner = await start_planner(**options)
    await fleet.add_router(planner.entry | {"tags": ["travel"]})

    agent = await fleet.agent("planner")
    result = await fleet.run(None, "to Oslo", tags=["travel", "trip"])

    [skill] = agent["skills"]
    assert (agent["display_name"], agent["runtime"]["transport"]) == ("Planner", "a2a")
    assert (skill["skill_id"], skill["description"]) == ("plan", "Plan a trip")
    assert skill["at_most_once"]
    assert (result.state, result.output) == ("succeeded", {"text": "heard to Oslo"})


async def test_status_messages_and_text_reach_the_timeline(fleet, planner):
    await fleet.add_router(planner.entry)

    result = await fleet.run("plan", "to Oslo")

    assert await fleet.notes(result.task_id, "progress") == [{"message": "thinking"}]
    assert "".join(await fleet.notes(result.task_id, "text")) == "heard to Oslo"
    assert "traceparent" not in planner.site.requests[-1][2]  # the caller gave none


async def test_each_kind_of_payload_and_answer_keeps_its_meaning(fleet, planner):
    await fleet.add_router(planner.entry)
    picture = {"name": "a.png", "media_type": "image/png", "base64": "UE5H"}

    for payload, output in [
        ({"text": "你好"}, {"text": "heard 你好"}),
        ({"nights": 3, "rate": [1.5]}, {"text": "", "data": [{"nights": 3, "rate": [1.5]}]}),
        ({"id": 2**53 + 1}, {"text": 'heard {"id":9007199254740993}'}),
        ([1], {"text": "heard [1]"}),
        ({}, {"text": "heard find a hotel"}),
        ("just say", {"text": "said"}),
        ("draw", {"text": "", "files": [picture]}),
    ]:
        result = await fleet.run("plan", payload, intent="find a hotel")
        assert result.output == output
        if "data" in output:
            assert type(result.output["data"][0]["nights"]) is int
    assert dict(planner.messages[0].metadata) == {"skill_id": "plan", "intent": "find a hotel"}


async def test_an_agent_that_takes_only_text_gets_json_as_text(fleet, planner):
    planner.card["defaultInputModes"] = ["text"]
    await fleet.add_router(planner.entry)

    await fleet.run("plan", {"nights": 3})

    assert get_message_text(planner.messages[0]) == '{"nights":3}'


async def test_a_rejection_sends_the_hop_to_another_agent(fleet, planner, start_planner):
    other = await start_planner()
    await fleet.add_router(planner.entry, other.entry | {"agent_id": "other"})

    result = await fleet.run("plan", "reject")

    assert result.state == "needs_human"
    assert {(e.agent_id, e.status, e.error.detail) for e in result.attempts} == {
        ("planner", "rejected", "I reject"),
        ("other", "rejected", "I reject"),
    }


async def test_a_failed_task_is_not_sent_again(fleet, planner):
    await fleet.add_router(planner.entry | {"at_most_once": False})

    result = await fleet.run("plan", "fail")

    assert (result.state, result.error.code, result.error.detail) == (
        "failed",
        "agent_failed",
        "I fail",
    )
    assert len(planner.messages) == 1


@pytest.mark.parametrize("at_most_once", [True, False])
async def test_a_request_for_authorisation_holds_the_task_for_a_person(
    fleet, planner, at_most_once
):
    await fleet.add_router(planner.entry | {"at_most_once": at_most_once})

    held = await fleet.run("plan", "sign in")

    assert held.state == "needs_human"
    assert [each.error.detail for each in held.attempts] == [
        "the agent asks for authorisation: I sign in"
    ]
    assert len(planner.messages) == 1


async def test_approval_comes_before_the_message(fleet, planner):
    await fleet.add_router(planner.entry | {"approval_required": True})

    held = await fleet.run("plan", "to Oslo")
    assert (held.state, planner.messages) == ("awaiting_approval", [])

    await fleet.client.approve(held.task_id, held.hold.hold_id)
    assert (await fleet.client.wait(held.task_id)).state == "succeeded"


@pytest.mark.parametrize("options", [{}, {"version": "0.3.0"}, {"streaming": False}], ids=str)
async def test_a_cancel_reaches_the_agent(fleet, start_planner, options):
    planner = await start_planner(**options)
    await fleet.add_router(planner.entry)
    running = asyncio.create_task(fleet.run("plan", "wait", task_id="t"))
    await until(lambda: planner.messages)

    await fleet.client.cancel("t")

    assert (await running).state == "cancelled"
    assert await until(lambda: planner.cancelled) == [planner.messages[0].task_id]


async def test_a_timeout_cancels_the_work_and_asks_a_person(fleet, planner):
    await fleet.add_router(planner.entry | {"timeout_sec": 0.2})

    result = await fleet.run("plan", "wait")

    assert (result.state, [each.status for each in result.attempts]) == (
        "needs_human",
        ["timed_out"],
    )
    await until(lambda: planner.cancelled)


async def started(fleet, planner):
    """A task that waits at the agent, whose own id for it is on the timeline."""
    running = asyncio.create_task(fleet.run("plan", "wait", task_id="t"))
    await until(lambda: planner.messages)
    await until(lambda: fleet.notes("t", "log"))
    return running


async def test_a_broken_stream_does_not_lose_the_task(fleet, planner):
    await fleet.add_router(planner.entry)
    running = await started(fleet, planner)

    planner.site.cut()
    planner.go_on.set()

    assert (await running).output == {"text": "heard wait"}
    assert len(planner.messages) == 1


async def test_after_a_takeover_the_result_is_fetched_and_handed_on(fleet, start_planner):
    planner, second = await start_planner(), await start_planner()
    entries = [
        planner.entry | {"next": {"skill_id": "check", "payload": "task_payload"}},
        second.entry | {"agent_id": "checker", "skills": {"plan": {"skill_id": "check"}}},
    ]
    second.go_on.set()
    first = await fleet.add_router(*entries)
    running = await started(fleet, planner)

    running.cancel()
    await first.stop()
    await fleet.add_router(*entries)
    planner.go_on.set()

    result = await fleet.client.wait("t")
    assert [(each.skill_id, each.status, each.output) for each in result.attempts] == [
        ("plan", "handoff", {"text": "heard wait"}),
        ("check", "done", {"text": "heard wait"}),
    ]
    assert (len(planner.messages), planner.cancelled) == (1, [])


async def test_a_busy_answer_costs_no_attempt(fleet, planner):
    await fleet.add_router(planner.entry)
    refusals = [Response(status_code=429), Response(status_code=503)]
    planner.site.intercept = lambda method, *_: method == "POST" and refusals and refusals.pop()

    result = await fleet.run("plan", "to Oslo")

    assert ([each.status for each in result.attempts], refusals) == (["done"], [])


@pytest.mark.parametrize(
    ("reply", "detail"),
    [
        (Response("<html>", 500), "HTTP 500"),
        (Response("<html>"), "unusable"),
        (Response('{"result": {}}'), "neither a message nor a task"),
        (Response("x" * 200_000), "limits.max_body_bytes"),
        (Response("data: " + "x" * 900_000, media_type="text/event-stream"), "max_body_bytes"),
    ],
    ids=["500", "html", "empty", "large", "large event"],
)
async def test_a_bad_reply_is_named_and_not_tried_again(fleet, planner, reply, detail):
    await fleet.add_router(planner.entry, limits={"max_body_bytes": 100_000})
    planner.site.intercept = lambda method, *_: method == "POST" and reply

    result = await fleet.run("plan", "to Oslo")

    [attempt] = result.attempts
    assert (result.state, attempt.error.code) == ("needs_human", "bad_reply")
    assert detail in attempt.error.detail


async def test_a_card_cannot_send_hops_to_another_origin(fleet, new_site):
    site, elsewhere = new_site(), await new_site().start(Response())
    card = card_of(f"{elsewhere.url}/rpc", version="0.3.0") | {"skills": []}
    await site.start(a2a_app(Planner(), card, "/rpc", card_name="agent.json"))
    await fleet.add_router({"agent_id": "planner", "a2a": site.url, "secret": "a-long-secret"})

    result = await fleet.run("planner", "to Oslo")

    assert (result.state, elsewhere.requests) == ("succeeded", [])
    assert (await fleet.agent("planner"))["report"]["warnings"] == [
        f"its card names {elsewhere.url}, but hops go to {site.url}"
    ]


async def test_an_agent_gets_the_bytes_of_the_files_in_its_payload(fleet, planner):
    await fleet.add_router(planner.entry, limits={"max_body_bytes": 100_000})
    small, large = [
        await fleet.client.upload(it, name="map.png") for it in (b"PNG", bytes(100_001))
    ]

    sent, refused = [await fleet.run("plan", {"map": each}) for each in (small, large)]

    [message] = planner.messages
    assert (sent.state, message.parts[1].raw, message.parts[1].filename) == (
        "succeeded",
        b"PNG",
        "map.png",
    )
    assert (refused.state, refused.error.code) == ("failed", "file_too_large")
