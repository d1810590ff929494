import hashlib

import pytest

from agent_reach.testing import Cluster
from tests.hosting.wire import beat, manifest, offer, register, route, send, skill

SETTINGS = {
    "service_token": "service",
    "agents": [
        {"id": "worker", "token": "agent", "roles": ["agent"], "zones": ["intranet"]},
        {"id": "narrow", "token": "narrow", "may_offer": ["greet"], "may_use": ["greet"]},
        {"id": "app", "tokens": ["caller", "caller-2"], "roles": ["caller"]},
        {"id": "alice", "token": "operator", "roles": ["operator"]},
        {"id": "hashed", "token_sha256": hashlib.sha256(b"hashed").hexdigest().upper()},
        {"id": "former", "token": "former", "enabled": False},
    ],
}


@pytest.fixture(scope="module")
def guarded():
    with Cluster(SETTINGS) as cluster:
        skills = skill("work", input_schema={"required": ["salary"]}), skill("greet")
        register(cluster, "worker", *skills, instance_id="i", zone="intranet", token="agent")
        yield cluster


@pytest.fixture(scope="module")
def unguarded():
    with Cluster() as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("request_line", "allowed"),
    [
        ("registry POST /v1/agents", "agent"),
        ("registry GET /v1/agents", "agent caller operator"),
        ("registry POST /v1/instances/x/heartbeat", "agent"),
        ("registry POST /v1/instances/x/report", "agent"),
        ("registry DELETE /v1/instances/x", "agent"),
        ("registry POST /v1/instances/x/drain", "operator"),
        ("registry POST /v1/instances/x/undrain", "operator"),
        ("registry POST /v1/agents/x/drain", "operator"),
        ("registry POST /v1/agents/x/undrain", "operator"),
        ("registry GET /v1/snapshot", "service"),
        ("registry POST /v1/outcomes", "service"),
        ("registry GET /", "operator"),
        ("router POST /v1/route", "caller operator"),
        ("router GET /v1/candidates", "caller operator"),
        ("router POST /v1/tasks", "caller operator"),
        ("router GET /v1/tasks", "caller operator"),
        ("router POST /v1/tasks/x/approve", "operator"),
    ],
)
def test_each_route_admits_its_roles_and_no_other(guarded, request_line, allowed):
    service, method, path = request_line.split()
    statuses = {
        token: send(getattr(guarded, f"{service}_url"), method, path, token=token).status
        for token in (None, "unknown", "former", "agent", "caller", "operator", "service")
    }
    assert [key for key, each in statuses.items() if each not in (401, 403)] == allowed.split()
    assert statuses[None] == statuses["unknown"] == 401


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("Bearer caller-2", 200),
        ("bearer  hashed", 200),
        ("Bearer former", 403),
        ("Bearer CALLER", 401),
        ("Basic caller", 401),
        ("Bearer", 401),
        ("Bearer \xff\xfe", 401),
    ],
)
def test_a_token_counts_only_as_a_bearer_and_to_the_letter(guarded, header, status):
    reply = send(guarded.registry_url, "GET", "/v1/agents", headers={"Authorization": header})
    assert reply.status == status
    assert reply.headers["WWW-Authenticate"] == ("Bearer" if status == 401 else None)


def test_the_probes_need_no_token(guarded):
    for url in (guarded.registry_url, guarded.router_url):
        assert send(url, "GET", "/healthz").json == {"status": "ok"}
        assert send(url, "GET", "/readyz").json == {"status": "ready"}


def test_an_agent_acts_only_as_itself(guarded):
    for reply in [
        offer(guarded, manifest("worker"), "hashed"),
        beat(guarded, "i", token="hashed"),
        send(guarded.registry_url, "POST", "/v1/instances/i/report", token="hashed"),
        send(guarded.registry_url, "DELETE", "/v1/instances/i", token="hashed"),
    ]:
        assert reply.problem == (403, "not_your_agent")


def test_an_agent_offers_only_the_skills_and_zones_that_it_may(guarded):
    greet = skill("greet")
    both = manifest("narrow", greet, skill("work"))
    assert offer(guarded, both, "narrow").problem == (403, "may_not_offer")
    zoned = manifest("narrow", greet, zone="intranet")
    assert offer(guarded, zoned, "narrow").problem == (403, "may_not_claim_zone")
    assert offer(guarded, manifest("narrow", greet), "narrow").status == 201


def test_a_caller_reaches_and_sees_only_the_skills_that_it_may_use(guarded):
    assert route(guarded, "narrow", tags=["greet"])["state"] == "routed"
    task = {"tags": ["work"], "fallback_tags": ["work"]}
    for path in ("/v1/route", "/v1/tasks"):
        reasons = send(guarded.router_url, "POST", path, task, "narrow").json["reasons"]
        assert [each["code"] for each in reasons] == ["not_permitted"]
    items = send(guarded.router_url, "GET", "/v1/candidates", token="narrow").json["items"]
    assert {each["skill"]["skill_id"] for each in items} == {"greet"}


@pytest.mark.settings({"agents": SETTINGS["agents"]})
def test_services_in_one_process_make_up_their_own_service_token(cluster):
    register(cluster, token="agent")
    assert route(cluster, "caller", tags=["work"])["state"] == "routed"
    assert send(cluster.registry_url, "GET", "/v1/snapshot").problem == (401, "service_only")


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "LOCALHOST:1"}, None),
        ({"Host": "[::1]:1"}, None),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, None),
        ({"Host": "elsewhere.example"}, "foreign_host"),
        ({"Host": "127.0.0.1.elsewhere.example"}, "foreign_host"),
        ({"Host": "[oops"}, "foreign_host"),
        ({"Host": "\xff"}, "foreign_host"),
        ({"Origin": "http://elsewhere.example"}, "foreign_origin"),
        ({"Origin": "http://127.0.0.1:1"}, "foreign_origin"),
        ({"Origin": "null"}, "foreign_origin"),
    ],
)
def test_open_services_trust_this_machine_but_not_pages_in_its_browser(unguarded, headers, code):
    for url, path in (unguarded.registry_url, "/v1/snapshot"), (unguarded.router_url, "/v1/tasks"):
        reply = send(url, "GET", path, headers=headers)
        assert (reply.status, reply.json.get("code")) == (403 if code else 200, code)


def test_with_identities_any_host_name_will_do(guarded):
    headers = {"Host": "reach.example"}
    assert send(guarded.registry_url, "GET", "/v1/agents", None, "caller", headers).status == 200
