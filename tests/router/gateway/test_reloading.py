"""Changing server.yaml under running services."""

import asyncio
import signal
import textwrap
from base64 import b64encode

import pytest
import yaml
from standardwebhooks import Webhook

from benchmarks.processes import Deployment
from tests.router.gateway.stage import Calls, Gate, status
from tests.router.tasks.stage import PlainAgents, done, identities, silence, until

BOSS = identities(boss={"roles": ["operator"], "allowed_targets": ["*"]})


@pytest.fixture(scope="module")
def site():
    with Deployment({"service_token": "between", "agents": BOSS}) as deployment:
        for service in (deployment.registry, deployment.router):
            service.first_settings = yaml.safe_load(service.config_path.read_text())
        yield deployment


def text_of(service, **changes):
    return yaml.safe_dump(service.first_settings | changes)


async def reload(http, service, text):
    service.config_path.write_text(text)
    return await Calls(http, service.url, "boss").send("POST", "/v1/admin/reload")


@pytest.fixture
def set_targets(site, http):
    async def apply(*targets):
        answer = await reload(http, site.router, text_of(site.router, targets=list(targets)))
        assert answer.status == 200, answer

    return apply


@pytest.fixture
def api(site, http):
    return Calls(http, site.router_url, "boss")


@pytest.mark.parametrize("name", ["registry", "router"])
async def test_a_change_a_signal_and_the_route_each_reload(site, http, name):
    service = getattr(site, name)

    async def knows(token):
        return (await Calls(http, service.url, token).send("GET", "/openapi.json")).status == 200

    def with_identity(token):
        return text_of(service, agents=BOSS + identities(**{token: {}}))

    assert (await reload(http, service, with_identity("route"))).status == 200
    assert await knows("route")

    service.config_path.write_text(with_identity("change"))
    await until(lambda: knows("change"))
    assert not await knows("route")

    service.config_path.write_text(with_identity("signal"))
    service.popen.send_signal(signal.SIGHUP)
    await until(lambda: "SIGHUP" in service.log)
    assert await knows("signal")


@pytest.mark.parametrize("name", ["registry", "router"])
async def test_a_file_that_will_not_do_is_reported_and_the_last_good_one_stays(site, http, name):
    service = getattr(site, name)
    good = text_of(service, agents=BOSS + identities(kept={}))
    await reload(http, service, good)
    cases = [
        ("", "is empty"),
        ("agents: [{id: boss, tok", "not valid YAML"),
        (good[: good.index("- id: kept") + len("- id: kept")], "needs token"),
        ("version: 1\n", "last identity"),
        (good + "tragets: []\n", "the nearest is 'targets'"),
        (text_of(service, data_dir="elsewhere"), "takes a restart"),
    ]

    for text, cause in cases:
        refusal = await reload(http, service, text)
        assert refusal.problem == (422, "bad_settings") and cause in refusal["detail"], refusal
    service.config_path.write_text(good + "unasked: 1\n")
    await until(lambda: "unknown key 'unasked'" in service.log)
    assert (await Calls(http, service.url, "kept").send("GET", "/openapi.json")).status == 200


async def test_a_reload_changes_what_is_sent_and_lets_requests_in_flight_end(
    api, set_targets, outside
):
    gate = Gate()
    old, new = await outside(gate), await outside()
    await set_targets(old.target(secret="old", max_connections=1))
    in_flight, queued = await api.reach(wait=0), await api.reach(wait=0)
    await old.has_seen(1)

    await set_targets(new.target(secret="new"))
    assert (await api.reach()).status == 200
    gate.set()

    assert [(await api.final(call))["state"] for call in (in_flight, queued)] == ["delivered"] * 2
    assert [each.headers["Authorization"] for each in new.seen] == ["Bearer new"] * 2
    await set_targets(new.target(actions={"create": {"approval_required": True}}))
    assert (await api.reach())["state"] == "awaiting_approval"
    await set_targets()
    assert (await api.reach()).problem == (404, "unknown_target")


async def test_switching_a_target_off_stops_its_retries(api, set_targets, outside):
    gate = Gate()

    async def busy(request):
        await gate.wait()
        return status(429)(request)

    system = await outside(busy)
    await set_targets(system.target())
    call = await api.reach(wait=0)
    await system.has_seen(1)

    await set_targets(system.target(enabled=False))
    gate.set()

    assert ((await api.final(call)).ending, len(system.seen)) == (
        (200, "failed", "switched_off"),
        1,
    )


async def test_a_reload_keeps_the_breaker_and_the_quota_of_an_unchanged_target(
    api, set_targets, outside
):
    system = await outside(status(500))
    target = system.target("flaky", breaker={"failures": 1}, rate_limit="2/hour")
    await set_targets(target)
    await api.reach(to="flaky")

    await set_targets(target, system.target("added"))

    assert (await api.reach(to="flaky")).ending == (502, "failed", "breaker_open")
    assert (await api.reach(to="flaky")).problem == (429, "rate_limited")


@pytest.mark.parametrize(
    ("change", "code"),
    [({"enabled": False}, "switched_off"), ({"allowed_targets": []}, "target_not_allowed")],
)
async def test_stopping_an_identity_stops_its_queued_calls(site, http, api, outside, change, code):
    gate = Gate()
    system = await outside(gate)

    async def set_runaway(**options):
        agents = BOSS + identities(runaway={"allowed_targets": ["*"], **options})
        text = text_of(site.router, agents=agents, targets=[system.target(max_connections=1)])
        assert (await reload(http, site.router, text)).status == 200

    await set_runaway()
    calls = [await api.as_("runaway").reach(wait=0) for _ in range(3)]
    await system.has_seen(1)
    await set_runaway(**change)
    gate.set()

    ends = [(await api.final(call)).ending[1:] for call in calls]
    assert (ends, len(system.seen)) == ([("delivered", None), *[("failed", code)] * 2], 1)
    assert (await api.act(calls[1], "retry"))["state"] == "delivered"


async def test_a_backlog_of_webhooks_follows_a_reload(site, http, api, outside):
    gate = Gate()
    receiver = await outside(gate)
    old, new = (b64encode(key).decode() for key in (b"old", b"new"))

    async def set_secret(secret):
        hooks = [{"url": receiver.url, "secret": f"whsec_{secret}"}]
        assert (await reload(http, site.router, text_of(site.router, webhooks=hooks))).status == 200

    await set_secret(old)
    await api.tasks.run("nobody")
    await receiver.has_seen(1)
    await api.tasks.run("nobody")
    await set_secret(new)
    gate.set()
    await receiver.has_seen(2)

    assert Webhook(new).verify(receiver.seen[1].body, dict(receiver.seen[1].headers))


@pytest.mark.parametrize("change", ["path", "method", "base_url", "fallback"])
async def test_an_approval_covers_the_request_as_it_was_shown(api, set_targets, outside, change):
    system, other = await outside(), await outside()
    remove = {"method": "DELETE", "path": "/tickets/{id}?soft=1", "approval_required": True}
    target = system.target(actions={"remove": remove}, base_url=f"{system.url}/api")
    await set_targets(target, other.target("other"))
    held = await api.reach("remove", {"id": 7, "permanent": True})
    shown = held["hold"]["pending"]
    assert (shown["method"], shown["path"]) == ("DELETE", "/api/tickets/7?soft=1&permanent=true")

    edits = {"path": "/all/{id}", "method": "POST", "base_url": other.url, "fallback": "other"}
    (remove if change in remove else target)[change] = edits[change]
    await set_targets(target, other.target("other"))
    again = await api.decide(held, "approve")

    assert (again["state"], system.seen + other.seen) == ("awaiting_approval", [])
    assert (await api.decide(held, "approve")).problem == (409, "hold_over")
    assert (await api.decide(again, "approve"))["state"] == "delivered"
    [sent], shown = system.seen + other.seen, again["hold"]["pending"]
    assert (sent.method, sent.path) == (shown["method"], shown["path"])
    assert [each["path"] for each in shown.get("fallbacks", [])] == (
        ["/tickets/7?permanent=true"] if change == "fallback" else []
    )


async def test_a_reload_between_attempts_holds_an_approved_call_again(api, set_targets, outside):
    gate = Gate()

    async def busy(request):
        await gate.wait()
        return status(429)(request)

    system = await outside(busy, {})
    await set_targets(system.target())
    held = await api.reach("pay")
    body = {"hold_id": held["hold"]["hold_id"]}
    await api.send("POST", f"/v1/calls/{held['call_id']}/approve", body, wait=0)
    await system.has_seen(1)

    await set_targets(system.target(actions={"pay": {"path": "/gifts", "approval_required": True}}))
    gate.set()

    async def hold():
        return (await api.get(held))["hold"]

    assert ((await until(hold))["pending"]["path"], len(system.seen)) == ("/gifts", 1)


async def test_the_approval_of_a_flows_step_covers_its_request_too(site, http, api, outside):
    system = await outside()
    steps = [{"id": "s", "approval_required": True, "call": {"target": "t", "action": "a"}}]

    async def set_path(path):
        target = system.target("t", actions={"a": {"path": path}})
        text = text_of(site.router, targets=[target], flows=[{"id": "f", "steps": steps}])
        assert (await reload(http, site.router, text)).status == 200

    await set_path("/refunds")
    held = await api.tasks.run(flow="f")
    assert held["hold"]["pending"]["path"] == "/refunds"
    await set_path("/gifts")
    await api.tasks.decide(held, "approve")

    again = await api.tasks.reaches(held["task_id"], "awaiting_approval")
    assert (again["hold"]["pending"]["path"], system.seen) == ("/gifts", [])


async def test_accepted_work_outlasts_a_file_that_is_cut_short_anywhere(site, http, api, outside):
    gate, ann = Gate(), api.as_("ann")
    system, first, receiver = await outside(gate), await outside(gate), await outside()
    whole = text_of(site.router, agents=None).replace("agents: null\n", "") + textwrap.dedent(f"""\
        agents:
          - {{id: boss, token: boss, roles: [operator]}}
          - id: ann
            token: ann
            allowed_targets: [first, cut]
        targets:
          - {{id: first, base_url: "{first.url}"}}
          - id: cut
            base_url: {system.url}
            max_connections: 1
            actions:
              put:
                path: /tickets
                method: PUT
            secret: hush
        flows:
          - id: plan
            steps:
              - {{id: one, call: {{target: first}}}}
              - {{id: two, needs: one, call: {{target: cut, action: put}}}}
        webhooks:
          - {{url: "{receiver.url}", secret: hush, events: finished}}
        """)
    assert (await reload(http, site.router, whole)).status == 200
    calls = [await ann.reach("put", to="cut", wait=0) for _ in range(3)]
    run_id = await ann.tasks.start(flow="plan")
    await system.has_seen(1)
    await first.has_seen(1)

    refusal = await reload(http, site.router, whole[: whole.index("ckets")])
    assert "ends in mid-line" in refusal["detail"]
    lines, taken = whole[: whole.index("    secret: hush")].splitlines(keepends=True), 0
    while "id: boss" in "".join(lines):
        taken += (await reload(http, site.router, "".join(lines))).status == 200
        gate.set()
        await asyncio.sleep(0.05)
        lines.pop()
    unheard = await api.tasks.run("nobody")
    assert (taken >= 8, len(system.seen), receiver.seen) == (True, 1, [])
    await reload(http, site.router, whole)

    assert [(await api.final(each))["state"] for each in calls] == ["delivered"] * 3
    assert (await api.tasks.final(run_id))["state"] == "succeeded"
    sent = [(each.method, each.path, each.headers["Authorization"]) for each in system.seen]
    assert sent == [("PUT", "/tickets", "Bearer hush")] * 4
    await receiver.has_seen(2)
    assert {each.json["data"]["task_id"] for each in receiver.seen} == {run_id, unheard["task_id"]}


async def test_an_open_task_outlasts_a_file_that_lacks_its_identity_or_its_flow(site, http, api):
    flows = [{"id": "plan", "steps": [{"id": "only", "tags": ["later"]}]}]
    everyone = BOSS + identities(worker={}, ann={})
    whole = text_of(site.router, agents=everyone, flows=flows)
    await reload(http, site.registry, text_of(site.registry, agents=everyone))
    await reload(http, site.router, whole)
    agents, later = (
        PlainAgents(http, site.registry_url),
        {"status": "retry_later", "after_sec": 0.2},
    )
    retry_forever = await agents.add("later", later, agent_id="worker")
    parent = await agents.add("parent", silence, agent_id="worker")
    task_id = await api.as_("ann").tasks.start("later")
    await api.as_("ann").tasks.start("parent")
    request = await parent.request()

    await reload(http, site.router, text_of(site.router, agents=everyone[:-1]))

    async def waits_for_settings():
        record = await api.tasks.get(task_id)
        return (record["waiting_for"] or {}).get("reason") == "settings_incomplete"

    await until(waits_for_settings)
    body = {"hop_token": request["hop_token"], "task": {"flow": "plan"}}
    refusal = await api.as_("worker").tasks.refusal("POST", f"/{request['task_id']}/subtasks", body)
    retry_forever.answers = (done(),)
    await reload(http, site.router, whole)

    assert refusal == (503, "settings_incomplete")
    assert (await api.tasks.final(task_id))["state"] == "succeeded"
    await api.tasks.act(request["task_id"], "cancel")
    await agents.close()


async def test_a_reload_hands_open_holds_to_the_new_approvers_and_releases_none(
    site, http, outside
):
    system = await outside()
    agents = BOSS + identities(old={"roles": ["approver"]}, new={"roles": ["approver"]})
    boss, old, new = (Calls(http, site.router.url, name) for name in ("boss", "old", "new"))

    async def apply(**approval):
        target = system.target("till", actions={"pay": {"approval": approval}})
        text = text_of(site.router, agents=agents, targets=[target])
        assert (await reload(http, site.router, text)).status == 200

    await apply(by=["old"])
    held = await boss.reach("pay", {"amount": 5}, to="till")
    await apply(by=["new"], when="amount > `100`", editable=["amount"])

    assert (await old.log(), (await old.decide(held, "approve")).status) == ([], 404)
    [shown] = await new.log()
    assert shown["hold"]["pending"]["editable"] == {"amount": {}}
    await new.decide(held, "approve", params={"amount": 4})
    assert [each.json for each in system.seen] == [{"amount": 4}]


async def test_an_edit_of_a_description_alone_is_reloaded(site, http, outside, tmp_path):
    system, file, boss = (
        await outside(),
        tmp_path / "api.yaml",
        Calls(http, site.router.url, "boss"),
    )

    def describe(name):
        paths = {"/it": {"post": {"operationId": name}}}
        file.write_text(yaml.safe_dump({"openapi": "3.1.0", "paths": paths}))

    async def has_the_new_action():
        return (await boss.reach("new", {}, to="api")).status == 200

    describe("old")
    target = system.plain_target("api", openapi={"file": str(file), "only": "*"})
    assert (await reload(http, site.router, text_of(site.router, targets=[target]))).status == 200
    assert not await has_the_new_action()
    describe("new")
    await until(has_the_new_action)
