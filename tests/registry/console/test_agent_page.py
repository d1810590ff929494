"""An agent's page is there whatever the agent has declared, and whatever happens meanwhile."""

import random
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from agent_reach.testing import Cluster
from tests.hosting.wire import NOWHERE, answering, beat, manifest, offer, send, skill

TEXTS = ["", " ", "a", "<i>", "%s %(a)s {0}", "写作", "\u202e", "a/b", "~1", "\0", "x" * 400, "…"]
NUMBERS = [0, 1, -1, 0.5, 1e308, 5e-324, 2**63, 10**400]
SECONDS = [5e-324, 1e-9, 0.9995, 59.95, 86400, 31_536_000, 1e15, 1e308]
TYPES = ["array", "object", "string", "null", ["array", "null"], ["array"]]
REFS = ["#", "#/$defs/a", "#/$defs/a/items", "#/properties/a", "#/anyOf/0", "#/$defs/%61"]
DRAFTS = ["http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"]


def value(rng, depth=0):
    if depth < 2 and rng.random() < 0.3:
        return rng.choice([[value(rng, depth + 1)], {rng.choice(TEXTS): value(rng, depth + 1)}])
    return rng.choice([None, True, *TEXTS, *NUMBERS])


def schema(rng, depth=0):
    if depth > 3 or rng.random() < 0.15:
        return rng.choice([True, False, {}, {"$ref": rng.choice(REFS[:2])}])

    def one():
        return schema(rng, depth + 1)

    def some():
        return [one() for _ in range(rng.randint(1, 3))]

    makers = {
        "type": lambda: rng.choice(TYPES),
        "properties": lambda: {rng.choice(TEXTS): one() for _ in range(3)},
        "required": lambda: rng.sample(TEXTS, 2),
        "items": lambda: rng.choice([one, one, some])(),
        "enum": lambda: [value(rng) for _ in range(rng.randint(0, 8))],
        "examples": lambda: [value(rng)],
        "$ref": lambda: rng.choice(REFS),
        "description": lambda: rng.choice(TEXTS),
        **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), some),
        **dict.fromkeys(("const", "default", "x-other"), lambda: value(rng)),
        **dict.fromkeys(("minimum", "maxItems"), lambda: rng.choice(NUMBERS)),
    }
    made = {key: makers[key]() for key in rng.sample(list(makers), rng.randint(1, 4))}
    if not depth:
        made |= {"$defs": {"a": one()}} | rng.choice([{}, {}, {"$schema": rng.choice(DRAFTS)}])
    return made


def odd_manifest(rng, agent_id):
    extras = {
        "avg_duration_sec": rng.choice(SECONDS),
        "timeout_sec": rng.choice(SECONDS),
        "cost": rng.choice(NUMBERS),
        "description": rng.choice(TEXTS),
    }
    fields = dict([rng.choice(list(extras.items()))], input_schema=schema(rng))
    runtime = {"instance_id": rng.choice("abc") + str(len(agent_id))}
    runtime["heartbeat_interval_sec"] = rng.choice([None, None, *SECONDS[:3]])
    made = manifest(agent_id, skill(rng.choice("pq"), **fields), **runtime)
    made["display_name"] = rng.choice(TEXTS)
    return made | rng.choice([{}, {"version": "1"}, {"version": "2.0+x"}])


def statuses(cluster, agent_id):
    paths = [f"/agents/{quote(agent_id, safe='')}", "/?q=w", "/try?skill_id=p", "/v1/agents"]
    return [send(cluster.registry_url, "GET", path).status for path in paths]


@pytest.mark.parametrize("rounds", [60, pytest.param(400, marks=pytest.mark.long)])
def test_whatever_the_registry_takes_it_can_show(cluster, rounds):
    rng, taken = random.Random(rounds), 0
    for _ in range(rounds):
        body = odd_manifest(rng, agent_id := rng.choice(["w", "w.写", "w-1.2:x"]))
        reply = offer(cluster, body)
        assert reply.status in (201, 422), (body, reply.body)
        if reply.status == 201:
            taken += 1
            beat(
                cluster,
                reply.json["instance_id"],
                agent_id,
                load_level=rng.random(),
                timestamp=1e308,
            )
            assert statuses(cluster, agent_id) == [200] * 4, body
    assert taken > rounds / 6


@pytest.mark.parametrize("router", ["own", "away", "garbled"])
def test_the_page_is_whole_while_instances_come_and_go(router):
    def churn(cluster):
        for number in range(25):
            own = skill(input_schema={"maximum": number})
            offer(cluster, manifest("w", own, instance_id="i") | {"version": str(number % 3)})
            error = {"code": "broke", "at": "2030-01-01T00:00:00Z", "task_id": "no such task"}
            outcomes = {"i": {"failed": 9, "last_error": error}}
            assert send(cluster.registry_url, "POST", "/v1/outcomes", outcomes).status == 204
            send(cluster.registry_url, "DELETE", "/v1/instances/i")

    with answering(["no router"]) as (url, _), ThreadPoolExecutor() as pool:
        urls = {"away": [NOWHERE], "garbled": [url]}.get(router)
        with Cluster({"registry": {"router_urls": urls}} if urls else {}) as cluster:
            offer(cluster, manifest("w", instance_id="i"))
            churning, seen = pool.submit(churn, cluster), set()
            while not churning.done():
                seen.add(send(cluster.registry_url, "GET", "/agents/w").status)
            churning.result()
            assert seen == {200}
