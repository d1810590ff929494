"""Who may call what, and how often."""

import asyncio

from tests.router.tasks.stage import identities, silence, until

ALL = {"allowed_targets": ["*"]}


async def test_a_file_with_only_agents_and_plain_targets_works(gateway, outside):
    system = await outside()
    agents = [{"id": "a", "tokens": ["old", "new"], "allowed_targets": ["tickets"]}]
    target = system.plain_target(secret="s3cret", timeout_ms=2000, retry={"max_attempts": 2})
    api = await gateway(target, version=1, agents=agents)

    for token in ("old", "new"):
        call = await api.as_(token).send("POST", "/reach/tickets", {"title": "No sound"})
        assert (call.status, call["identity_id"]) == (200, "a")
        assert system.seen[-1].json == {"title": "No sound", "task_id": call["call_id"]}
        assert system.seen[-1].headers.getall("Authorization") == ["Bearer s3cret"]


async def test_each_refusal_has_its_status_sends_nothing_and_is_on_record(gateway, outside):
    system = await outside()
    agents = identities(
        reader={"allowed_targets": ["tickets:query", "ghost", "closed"]},
        asleep={**ALL, "enabled": False},
        boss={"roles": ["operator"]},
    )
    api = await gateway(system.target(), system.target("closed", enabled=False), agents=agents)
    cases = [
        (None, "tickets", 401, "unauthenticated"),
        ("wrong", "tickets", 401, "unauthenticated"),
        ("reader", "tickets", 403, "target_not_allowed"),
        ("reader", "unlisted", 403, "target_not_allowed"),
        ("boss", "tickets", 403, "target_not_allowed"),
        ("reader", "ghost", 404, "unknown_target"),
        ("reader", "closed", 503, "switched_off"),
        ("asleep", "tickets", 503, "switched_off"),
    ]

    for token, target_id, *problem in cases:
        assert (await api.as_(token).reach(to=target_id)).problem == tuple(problem)

    assert system.seen == []
    log = await api.as_("boss").log(state="refused")
    assert [(each["identity_id"], each["target_id"], each["error"]["code"]) for each in log] == [
        (None if status == 401 else token, target_id, code)
        for token, target_id, status, code in reversed(cases)
    ]
    assert (await api.as_("reader").reach("query", {"id": 1})).status == 200


async def test_refusals_and_repeats_spend_no_quota(gateway, outside):
    system = await outside()
    agents = identities(a={**ALL, "rate_limit": "2/hour"}, b=ALL)
    api = await gateway(system.target(rate_limit="3/hour"), agents=agents)
    a, b = api.as_("a"), api.as_("b")

    assert [(await a.reach("query")).status for _ in range(3)] == [422] * 3
    assert [(await a.reach(request_id=name)).status for name in "xxxy"] == [200] * 4
    over = await a.reach()
    assert over.problem == (429, "rate_limited") and "identity a" in over["detail"]
    assert 3000 < int(over.headers["Retry-After"]) <= 3600
    assert (await a.reach(request_id="x"))["deduplicated"]

    assert (await b.reach()).status == 200
    assert "target tickets" in (await b.reach())["detail"]
    assert len(system.seen) == 3


async def test_a_limit_lets_calls_through_again_as_its_window_slides(gateway, outside):
    system = await outside()
    api = await gateway(system.target(rate_limit="2/second"))

    burst = await asyncio.gather(*(api.reach() for _ in range(6)))
    assert {call.status for call in burst} == {200, 429}

    async def is_let_through():
        return (await api.reach()).status == 200

    await until(is_let_through)


async def test_a_hop_token_works_for_its_own_agent_and_only_during_its_attempt(gateway, outside):
    system = await outside()
    api = await gateway(system.plain_target(), agents=identities(work=ALL, other=ALL))
    agent, own = await api.agents.add("work", silence), api.as_("work")
    task_id = await own.tasks.start("work")
    token = (await agent.request())["hop_token"]

    assert (await own.reach(hop_token=token))["task_id"] == task_id
    assert system.seen[0].json == {"action": "create", "params": {}, "task_id": task_id}
    assert (await api.as_("other").reach(hop_token=token)).problem == (403, "not_your_agent")
    for wrong in ("", "x", f"x.{task_id}", "x.\0"):
        assert (await own.reach(hop_token=wrong)).problem == (409, "attempt_over")
    assert (await own.reach(hop_token=token, task_id="another")).problem == (409, "attempt_over")
    await own.tasks.act(task_id, "cancel")
    assert (await own.reach(params={"n": 2}, hop_token=token)).problem == (409, "attempt_over")
    assert len(system.seen) == 1
