from urllib.parse import urlencode

from agent_reach.testing import Cluster
from benchmarks.processes import wait_until
from tests.hosting.wire import beat, listed, register, register_reachable, send, skill


def test_an_item_holds_the_manifest_and_the_instances_health(cluster):
    schema = {"type": "object", "required": ["text"]}
    register_reachable(
        cluster, "worker", skill(input_schema=schema), instance_id="i", zone="intranet"
    )
    item = listed(cluster)["i"]
    assert (item["skills"][0]["input_schema"], item["runtime"]["zone"]) == (schema, "intranet")
    assert (item["state"], item["region"]) == ("alive", "default")
    assert (item["health_score"], item["history_success_rate"]) == (1, 1)


def test_a_filter_needs_all_its_tags_in_any_case(cluster):
    register(cluster, "a", skill(tags=["Straße"]), tags=["写作"], instance_id="both")
    register(cluster, "b", tags=["写作"], instance_id="one")
    for tags, found in [
        (["写作"], ["both", "one"]),
        ([" STRASSE", "写作", "Work"], ["both"]),
        (["写作", "absent"], []),
    ]:
        assert list(listed(cluster, urlencode({"tag": tags}, doseq=True))) == found


def test_pages_skip_and_repeat_nobody_while_instances_leave(cluster):
    agents = ["a", "a", "a b", "a-b", "ab", "b", "摘要"]
    expected = [register(cluster, name, instance_id=f"i{n}") for n, name in enumerate(agents)]
    seen, cursor = [], ""
    while cursor is not None:
        query = urlencode({"limit": 2, "cursor": cursor})
        page = send(cluster.registry_url, "GET", f"/v1/agents?{query}").json
        seen += [item["instance_id"] for item in page["items"]]
        send(cluster.registry_url, "DELETE", f"/v1/instances/{seen[-1]}")
        cursor = page["next"]
    assert seen == expected


def test_a_peers_instances_are_listed_with_their_region_and_score():
    with Cluster({"registry": {"region": "far-east", "ttl_sec": 9}}) as far:
        register_reachable(far, "writer", instance_id="theirs")
        beat(far, "theirs", "writer", load_level=1)
        with Cluster({"registry": {"peers": [far.registry_url]}}) as near:
            register(near, "reader", instance_id="ours")

            def has_heard():
                beat(far, "theirs", "writer", load_level=1)
                return listed(near).get("theirs", {}).get("health_score") == 0.75

            wait_until(has_heard)
            ours, theirs = listed(near).values()
            assert (ours["region"], ours["load_level"]) == ("default", 0)
            assert (theirs["region"], theirs["state"]) == ("far-east", "alive")
            assert theirs["health"] is theirs["load_level"] is theirs["last_heartbeat_at"] is None
            for page in ("/", "/?q=far-east", "/agents/writer"):
                shown = send(near.registry_url, "GET", page).body
                assert b"far-east" in shown
                assert b"0.75" in shown


def test_an_auth_token_reaches_routers_only(cluster):
    register(cluster, auth_token="hush-hush")
    assert b"hush-hush" in send(cluster.registry_url, "GET", "/v1/snapshot").body
    for reply in [
        send(cluster.registry_url, "GET", "/v1/agents"),
        send(cluster.registry_url, "GET", "/"),
        send(cluster.router_url, "GET", "/v1/candidates"),
        send(cluster.router_url, "POST", "/v1/route", {"tags": ["work"]}),
    ]:
        assert b"worker" in reply.body
        assert b"hush-hush" not in reply.body
