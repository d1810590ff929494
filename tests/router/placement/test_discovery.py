"""/v1/route and /v1/candidates."""

from urllib.parse import urlencode

import pytest

from agent_reach.testing import Cluster
from tests.hosting.wire import answering, register, route, send, skill

ORDER = {
    "required": ["id"],
    "properties": {"id": {}, "lines": {"items": {"properties": {"a/b": {"type": "integer"}}}}},
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def shop():
    with Cluster() as cluster:
        for name in ("c1", "c2"):
            refund = skill("refund", input_schema=ORDER, tags=["money"])
            register(cluster, "clerk", refund, skill("greet", tags=["talk"]), instance_id=name)
        tags = ["Straße", "ΟΔΟΣ", "摘要", "café", "API", "refund-policy"]
        register(cluster, "scribe", skill("write"), tags=tags, instance_id="s", zone="intranet")
        yield cluster


@pytest.mark.parametrize("tag", ["STRASSE", "οδος", "\u3000摘要 ", "CAFE\u0301", "ａｐｉ", "Write"])
def test_tags_match_in_any_case_and_script(shop, tag):
    decision = route(shop, tags=[tag])
    assert (decision["agent_id"], decision["matched_by"]) == ("scribe", "tags")


@pytest.mark.parametrize(
    ("task", "matched_by"),
    [
        ({"skill_id": "write"}, "skill_id"),
        ({"tags": ["write"], "zone": "intranet"}, "tags"),
        ({"tags": ["refund"], "payload": {}, "fallback_tags": ["write"]}, "fallback_tags"),
    ],
)
def test_a_decision_says_how_it_matched_and_runs_nothing(shop, task, matched_by):
    decision = route(shop, **task)
    assert (decision["instance_id"], decision["matched_by"]) == ("s", matched_by)
    assert send(shop.router_url, "GET", "/v1/tasks").json["items"] == []


@pytest.mark.parametrize(
    ("task", "code", "words"),
    [
        ({"tags": ["refnud"]}, "no_match", "did you mean 'refund'?"),
        ({"tags": ["money", "talk"]}, "no_match", "no one skill has all of the tags"),
        ({"skill_id": "money"}, "no_match", "no live agent has the skill 'money'"),
        ({"tags": ["greet"], "zone": "intranet"}, "wrong_zone", "zone"),
    ],
)
def test_unrouted_says_why_once_for_all_replicas(shop, task, code, words):
    [reason] = route(shop, **task)["reasons"]
    assert reason["code"] == code
    assert words in reason["detail"]


def test_a_suggestion_is_never_the_very_name_that_was_not_found(shop):
    [reason] = route(shop, skill_id="money")["reasons"]
    assert "did you mean" not in reason["detail"]
    [reason] = route(shop, skill_id="Greet")["reasons"]
    assert "did you mean 'greet'?" in reason["detail"]


def test_reasons_go_down_to_the_payloads_fields(shop):
    reasons = route(shop, tags=["refund"], payload={"lines": [{}, {"a/b": "2"}], "x": 1})["reasons"]
    assert sorted((each["agent_id"], each["skill_id"], each["pointer"]) for each in reasons) == [
        ("clerk", "refund", pointer) for pointer in ("/id", "/lines/1/a~1b", "/x")
    ]


def test_a_reason_does_not_quote_a_long_value_whole(shop):
    payload = {"id": 1, "lines": [{"a/b": "x" * 100_000}]}
    [reason] = route(shop, tags=["refund"], payload=payload)["reasons"]
    assert len(reason["detail"]) < 300
    assert reason["detail"].endswith('is not of type "integer"')


def test_candidates_come_in_pages_with_their_schemas(shop):
    def page(**query):
        return send(shop.router_url, "GET", f"/v1/candidates?{urlencode(query)}").json

    first = page(limit=3)
    last = page(limit=3, cursor=first["next"])
    found = [(each["instance_id"], each["skill"]["skill_id"]) for each in first["items"]]
    assert found == [("c1", "greet"), ("c1", "refund"), ("c2", "greet")]
    assert ([each["instance_id"] for each in last["items"]], last["next"]) == (["c2", "s"], None)
    assert [each["skill"]["input_schema"] for each in page(tag="MONEY")["items"]] == [ORDER] * 2


def test_the_payload_chooses_between_skills_with_the_same_tag(cluster):
    for kind in ("string", "number"):
        register(cluster, kind, skill(input_schema={"type": kind}))
    chosen = [route(cluster, tags=["work"], payload=each)["agent_id"] for each in ("a", 1)]
    assert chosen == ["string", "number"]


def test_a_task_whose_instance_is_down_goes_to_its_twin(cluster):
    with answering({"status": "done", "output": {}}) as (url, asked):
        register(cluster, instance_id="down")
        register(cluster, instance_id="up", endpoint=url)
        send(cluster.router_url, "GET", "/v1/candidates")  # brings the router up to date
        for _ in range(10):
            record = send(cluster.router_url, "POST", "/v1/tasks", {"tags": ["work"]}).json
            assert record["state"] == "succeeded"
            assert [each["instance_id"] for each in record["attempts"]] in (["up"], ["down", "up"])
    assert len(asked) == 10
