from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from tests.hosting.wire import beat, register, send, skill


def fetch(cluster, query=""):
    headers = {"Accept": "application/msgpack"}
    reply = send(cluster.registry_url, "GET", f"/v1/snapshot?{query}", headers=headers)
    assert reply.headers["Content-Type"] == "application/msgpack"
    return msgpack.unpackb(reply.body)


def ids(delta):
    return sorted(each["instance_id"] for each in delta["instances"])


def test_a_snapshot_holds_each_schema_once_and_exactly(cluster):
    for name, schema in (
        ("a", {"const": 2**70, "title": "t"}),
        ("b", {"title": "t", "const": 2**70}),
    ):
        register(cluster, name, skill(input_schema=schema, output_schema=schema), instance_id=name)
    snapshot = fetch(cluster)
    assert (snapshot["full"], ids(snapshot)) == (True, ["a", "b"])
    assert list(snapshot["schemas"].values()) == [f'{{"const":{2**70},"title":"t"}}']


def test_a_delta_holds_only_what_changed_and_heartbeats_change_nothing(cluster):
    for name in ("stays", "leaves"):
        register(cluster, instance_id=name)
    since = fetch(cluster)["version"]
    beat(cluster, "stays")
    register(cluster, instance_id="comes")
    send(cluster.registry_url, "DELETE", "/v1/instances/leaves")
    delta = fetch(cluster, f"since={since}")
    assert (delta["full"], ids(delta), delta["removed"]) == (False, ["comes"], ["leaves"])


@pytest.mark.parametrize("query", ["since=1&epoch=another", "since=999", "since=-1"])
def test_a_version_that_the_registry_cannot_place_gets_a_whole_snapshot_at_once(cluster, query):
    register(cluster, instance_id="i")
    snapshot = fetch(cluster, f"{query}&wait=600")
    assert (snapshot["full"], ids(snapshot)) == (True, ["i"])


def test_a_long_poll_ends_with_the_next_change_or_else_empty(cluster):
    assert fetch(cluster, "since=0&wait=0.01")["version"] == 0
    with ThreadPoolExecutor() as threads:
        poll = threads.submit(fetch, cluster, "since=0&wait=600")
        register(cluster, instance_id="i")
        assert ids(poll.result()) == ["i"]
