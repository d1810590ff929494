"""Setting shares: over HTTP, from the command line and on the agent's page."""

import json

import pytest

from agent_reach.testing import Cluster
from benchmarks.processes import wait_until
from tests.cli.conftest import run
from tests.hosting.wire import NOWHERE, route, send, skill
from tests.registry.console.visitor import Visitor
from tests.router.versions.rollout import TRAFFIC, Rollout, task, turn


def shares_at(cluster):
    return send(cluster.registry_url, "GET", TRAFFIC).json.get("shares")


def rows(result):
    return [line.split() for line in result.stdout.splitlines()]


def test_the_reply_says_what_each_version_gets_now(rollout):
    for version in "124":
        rollout.register(version)

    reply = rollout.share({"1": 60, "2": 20, "3": 20})

    assert [[*each.values()] for each in reply["versions"]] == [
        ["1", 1, 60, 75],
        ["2", 1, 20, 25],
        ["3", 0, 20, 0],
        ["4", 1, None, 0],
    ]


def test_bad_shares_are_refused_and_change_nothing(cluster, rollout):
    assert send(cluster.registry_url, "PUT", TRAFFIC, {"1": 100}).json["code"] == "unknown_agent"
    rollout.register("1")
    rollout.share({"1": 33.3, "2": 33.3, "3": 33.3})
    too_many = {str(n): 4 for n in range(25)}

    for bad in ({}, {"2": 10}, {"1": 110, "2": -10}, {"1": "100"}, {"a b": 100}, [100], too_many):
        assert send(cluster.registry_url, "PUT", TRAFFIC, bad).status == 422, bad

    assert b"add up to 10" in send(cluster.registry_url, "PUT", TRAFFIC, {"2": 10}).body
    assert shares_at(cluster) == {"1": 33.3, "2": 33.3, "3": 33.3}


def test_shares_outlast_a_restart_and_their_agents_instances(tmp_path):
    with Cluster({"data_dir": str(tmp_path)}) as cluster:
        instance_id = Rollout(cluster).register("1")
        Rollout(cluster).share({"2": 100})
        send(cluster.registry_url, "DELETE", f"/v1/instances/{instance_id}")

    with Cluster({"data_dir": str(tmp_path)}) as cluster:
        for version in "12":
            Rollout(cluster).register(version)
        Rollout(cluster).settle()
        assert {route(cluster, skill_id="write")["version"] for _ in range(20)} == {"2"}


def test_shares_and_their_clearing_reach_a_peer_and_its_router(cluster, rollout):
    for version in "12":
        rollout.register(version)
    rollout.share({"1": 100})

    with Cluster({"registry": {"peers": [cluster.registry_url]}}) as peer:
        wait_until(lambda: shares_at(peer) == {"1": 100})
        rollout.share({"2": 100})
        Rollout(peer).settle()
        assert {route(peer, skill_id="write")["version"] for _ in range(20)} == {"2"}
        send(cluster.registry_url, "DELETE", TRAFFIC)
        wait_until(lambda: shares_at(peer) == {})


def test_the_command_sets_shows_and_clears_shares(cluster, rollout):
    def cli(*args, **options):
        return run(*args, env=cluster.env, **options)

    rollout.register("1", skill("write"), skill("same"))
    rollout.register("2", skill("write", input_schema={"type": "string"}), skill("same"))

    shown = cli("traffic", "writer", "1=89,5", "2=0%", "3=10.5")
    assert rows(shown)[1:4] == [
        ["1", "1", "89.5%", "100%"],
        ["2", "1", "0%", "0%"],
        ["3", "0", "10.5%", "0%"],
    ]
    assert "Version 3 has no live instance" in shown.stdout
    assert json.loads(cli("traffic", "writer", "--json").stdout)["shares"]["3"] == 10.5
    rollout.settle()
    assert ["version", "1"] in rows(cli("route", "--skill", "same", code=1))
    assert rows(cli("agents"))[1][:3] == ["writer", "1,", "2"]
    headings = [each for each in cli("agents", "writer").stdout.splitlines() if "Skill" in each]
    assert sorted(headings) == [
        "Skill same",
        "Skill write, in version 1",
        "Skill write, in version 2",
    ]
    assert "No shares are set" in cli("traffic", "writer", "--clear").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["1"], "not VERSION=PERCENT"),
        (["1=ten"], "percentage from 0 to 100"),
        (["1=nan"], "percentage from 0 to 100"),
        (["=100"], "is not a version"),
        (["1=50", "1=50"], "given twice"),
        (["1=100", "--clear"], "either"),
    ],
)
def test_the_command_names_what_is_wrong_with_its_words(words, cause):
    refused = run("traffic", "writer", *words, code=2, env={"AGENT_REACH_REGISTRY": NOWHERE})
    assert cause in refused.output


def test_check_tries_a_new_versions_schemas_on_the_old_ones_tasks(cluster, client, rollout):
    rollout.deploy("1")
    client.submit_task(task())
    new = {"agent_id": "writer", "version": "2", "skills": [skill("write", input_schema=False)]}

    checked = run("check", "--manifest", "-", env=cluster.env, stdin=json.dumps(new), code=1)

    assert "write: 1 payload refused" in checked.stdout


def test_the_page_compares_versions_links_to_their_work_and_sets_shares(cluster, client, rollout):
    visitor = Visitor(cluster.registry_url)
    plain = rollout.deploy(None)
    assert not visitor.get("/agents/writer").ids("version-")
    plain.stop()
    rollout.deploy("1")
    open_id = client.submit_task(task("pause"), wait=0).task_id
    turn_id = client.submit_task(turn("s")).task_id
    rollout.register("2", skill("write", input_schema={"type": "object", "required": ["lines"]}))

    page = visitor.press(
        visitor.get("/agents/writer"), "traffic", **{"share:1": " ", "share:2": "100 %"}
    )

    assert shares_at(cluster) == {"2": 100}
    assert (page.ids("version-"), page.ids("skill-")) == (
        ["1", "2"],
        ["pause/1", "write/1", "write/2"],
    )
    links = {each.path for each in page.addresses("href")}
    assert {f"/tasks/{open_id}", f"/tasks/{turn_id}/session"} <= links
    assert "add up to 90" in visitor.press(page, "traffic", **{"share:1": "90"}).text
    assert "Shares cleared" in visitor.press(page, "traffic", clear="yes").text
    assert shares_at(cluster) == {}


def test_try_it_starts_from_the_schema_of_the_largest_share(cluster, rollout):
    for version in "12":
        field = f"field_{version}"
        schema = {"type": "object", "properties": {field: {"type": "string"}}, "required": [field]}
        rollout.register(version, skill("write", input_schema=schema))

    for version in "12":
        rollout.share({version: 100})
        assert f"field_{version}" in Visitor(cluster.registry_url).get("/try?skill_id=write").text


def test_the_page_sets_shares_while_no_router_answers():
    with Cluster({"registry": {"router_urls": [NOWHERE]}}) as cluster:
        Rollout(cluster).register("1")
        visitor = Visitor(cluster.registry_url)

        page = visitor.press(visitor.get("/agents/writer"), "traffic", **{"share:1": "100"})

        assert "No router has answered" in page.text and shares_at(cluster) == {"1": 100}


def test_a_rollback_says_how_to_move_sessions_and_that_moves_them(cluster, client, rollout):
    for version in "122":
        rollout.deploy(version)
    rollout.share({"2": 100})
    client.submit_task(turn("s"))

    advice = run("traffic", "writer", "1=100", env=cluster.env).stdout.partition("agent-reach ")[2]
    rollout.settle()
    assert client.submit_task(turn("s")).output == "2"
    assert "stays on the version" in Visitor(cluster.registry_url).get("/agents/writer").text
    run(*advice.split(), env=cluster.env)
    rollout.settle()

    assert client.submit_task(turn("s")).output == "1"
    run("drain", "writer", "--version", "3", env=cluster.env, code=4)
