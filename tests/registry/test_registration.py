import pytest

from agent_reach.testing import Cluster
from tests.hosting.wire import NOWHERE, beat, listed, manifest, offer, register, route, send, skill


@pytest.fixture(scope="module")
def strict():
    """Shared by the tests whose manifests it refuses, so it stays empty."""
    with Cluster({"limits": {"max_skills": 3}}) as running:
        yield running


def test_an_agent_is_listed_and_routable_the_moment_its_registration_returns(cluster):
    for number in range(20):
        reply = offer(cluster, manifest("摘要", skill(f"s{number}"), instance_id=f"i{number}"))
        assert reply.json == {"agent_id": "摘要", "instance_id": f"i{number}", "ttl_sec": 90}
        assert route(cluster, skill_id=f"s{number}")["instance_id"] == f"i{number}"
        assert f"i{number}" in listed(cluster)


def with_schema(schema):
    return manifest("a", skill("fine"), skill(input_schema=schema))


@pytest.mark.parametrize(
    ("body", "pointer"),
    [
        ({"runtime": {"endpoint": NOWHERE}}, "/agent_id"),
        (manifest() | {"runtime": {}}, "/runtime/endpoint"),
        (manifest() | {"skils": []}, "/skils"),
        (manifest("a/b"), "/agent_id"),
        (manifest("a\n"), "/agent_id"),
        (manifest(tags=["fine", " "]), "/tags/1"),
        (manifest("a", {"skill_id": "s", "input_schema": {}}), "/skills/0/output_schema"),
        (manifest("a", {"skill_id": "s", "output_schema": {}}), "/skills/0/input_schema"),
        (manifest("a", skill(), skill()), "/skills/1/skill_id"),
        (manifest("a", skill(timeout_sec=0)), "/skills/0/timeout_sec"),
        (manifest("a", skill(output_schema={"type": "text"})), "/skills/0/output_schema/type"),
        (with_schema(None), "/skills/1/input_schema"),
        (with_schema({"required": "name"}), "/skills/1/input_schema/required"),
        (
            with_schema({"properties": {"a/b": {"minimum": "1"}}}),
            "/skills/1/input_schema/properties/a~1b/minimum",
        ),
        (with_schema({"pattern": "("}), "/skills/1/input_schema/pattern"),
        (with_schema({"$ref": "#/$defs/absent"}), "/skills/1/input_schema"),
        (with_schema({"$schema": "urn:unknown"}), "/skills/1/input_schema"),
        (manifest(instance_id="a b"), "/runtime/instance_id"),
        (manifest(max_concurrency=0), "/runtime/max_concurrency"),
        (manifest(transport="pigeon"), "/runtime/transport"),
        (manifest(auth_token="two\r\nlines"), "/runtime/auth_token"),
        (manifest(heartbeat_interval_sec=0), "/runtime/heartbeat_interval_sec"),
    ],
)
def test_a_refusal_points_at_the_faulty_spot(strict, body, pointer):
    reply = offer(strict, body)
    assert (reply.problem[0], reply.pointers) == (422, [pointer])
    assert listed(strict) == {}


@pytest.mark.parametrize(
    "endpoint",
    [
        "",
        "localhost:8100",
        "ftp://localhost/",
        "http://",
        "http://localhost:99999",
        "http://[::1",
        "http://me:secret@localhost/",
        "http://0.0.0.0:8100",
        "http://[::]:8100",
        "http://localhost:0",
        "http://local host/",
    ],
)
def test_an_endpoint_that_no_router_could_dial_is_refused(strict, endpoint):
    reply = offer(strict, manifest(endpoint=endpoint))
    assert (reply.status, reply.pointers) == (422, ["/runtime/endpoint"])


def test_a_heartbeat_interval_may_be_a_third_of_the_ttl_and_no_more(cluster):
    assert offer(cluster, manifest(heartbeat_interval_sec=30)).status == 201
    reply = offer(cluster, manifest(heartbeat_interval_sec=30.1))
    assert reply.problem == (422, "heartbeat_too_slow")


def test_too_many_skills_are_refused_by_the_name_of_the_limit(strict):
    reply = offer(strict, manifest("a", *map(skill, "abcd")))
    assert reply.problem == (422, "too_many_skills")
    assert "limits.max_skills (3)" in reply.json["detail"]


@pytest.mark.settings({"limits": {"max_instances": 1}})
def test_a_full_registry_refuses_newcomers_but_not_its_own_or_their_successors(cluster):
    register(cluster, instance_id="old", endpoint=NOWHERE)
    reply = offer(cluster, manifest(instance_id="other"))
    assert reply.problem == (429, "too_many_instances")
    assert reply.headers["Retry-After"]
    register(cluster, instance_id="old", endpoint=NOWHERE)
    register(cluster, instance_id="new", endpoint=NOWHERE)
    assert list(listed(cluster)) == ["new"]


def test_a_replica_that_leaves_keeps_its_twin_in_and_a_late_heartbeat_does_not_revive_it(cluster):
    one, two = (register(cluster, endpoint=f"{NOWHERE}/{each}") for each in "ab")
    assert send(cluster.registry_url, "DELETE", f"/v1/instances/{one}").status == 204
    assert beat(cluster, one).problem == (404, "unknown_instance")
    assert list(listed(cluster)) == [two]


def test_a_new_instance_replaces_the_last_of_its_agent_at_the_same_endpoint(cluster):
    neighbour = register(cluster, "neighbour")
    old, new = register(cluster), register(cluster)
    assert beat(cluster, old).status == 404
    assert send(cluster.registry_url, "DELETE", f"/v1/instances/{old}").status == 404
    assert list(listed(cluster)) == [neighbour, new]


def test_registering_again_replaces_the_manifest(cluster):
    register(cluster, "worker", skill("old"), instance_id="i")
    register(cluster, "worker", skill("new"), instance_id="i")
    assert (list(listed(cluster, "tag=new")), listed(cluster, "tag=old")) == (["i"], {})


def test_an_agent_cannot_take_the_instance_id_of_another(cluster):
    register(cluster, instance_id="i")
    assert offer(cluster, manifest("other", instance_id="i")).problem == (409, "instance_id_taken")
    assert beat(cluster, "i", "other").pointers == ["/agent_id"]
