import json

import pytest
import yaml

from agent_reach import Task
from agent_reach.testing import Cluster
from benchmarks.ports import free_port
from tests.cli.conftest import run


@pytest.fixture
def settings(tmp_path, target, monkeypatch):
    bank = {"id": "bank", "base_url": f"http://127.0.0.1:{target.server_port}"}
    given = {"data_dir": str(tmp_path / "data"), "targets": [bank]}
    (tmp_path / "server.yaml").write_text(yaml.safe_dump(given))
    monkeypatch.chdir(tmp_path)
    return given


def offer(cluster):
    agent = cluster.agent("worker")
    for skill_id, is_held in (("echo", False), ("pay", True)):
        agent.skill(
            skill_id=skill_id, approval_required=is_held, input_schema={}, output_schema={}
        )(lambda payload: payload)
    return cluster.client()


def test_work_carries_on_from_the_copy(settings, postgres, target):
    url, payload = postgres.new_journal(), {"big": 2**70, "text": "摘要\0"}
    with Cluster(settings) as cluster:
        client = offer(cluster)
        done = [client.submit_task(Task(tags=["echo"], payload=payload)) for _ in range(70)]
        held = client.submit_task(Task(tags=["pay"], payload=payload))
        client.reach("bank", params={"sum": 1}, request_id="once")
        story = run("tasks", "show", done[0].task_id, "--json", env=cluster.env).stdout

    assert run("journal", "copy", url).stdout.startswith("Copied 71 tasks and 1 call. Set router")

    with Cluster(settings | {"router": {"journal": url}}) as cluster:
        client = offer(cluster)
        assert run("tasks", "show", done[0].task_id, "--json", env=cluster.env).stdout == story
        listed = run("tasks", "--tag", "echo", "-n", 99, "--json", env=cluster.env).stdout
        assert len(json.loads(listed)) == 70
        run("approve", held.task_id, held.hold.hold_id, env=cluster.env)
        assert client.wait(held.task_id).output == payload
        assert client.reach("bank", params={"sum": 1}, request_id="once").deduplicated
    assert len(target.received) == 1


def test_a_journal_in_use_is_not_copied_nor_is_one_copied_twice(settings, postgres, tmp_path):
    url = postgres.new_journal()
    assert "there is no journal at" in run("journal", "copy", url, code=1).stderr
    with Cluster(settings) as cluster:
        offer(cluster).submit_task(Task(tags=["echo"]))
        assert "stop it first" in run("journal", "copy", url, code=1).stderr
    (tmp_path / "server.yaml").write_text(yaml.safe_dump(settings | {"router": {"journal": url}}))

    assert json.loads(run("journal", "copy", "--json").stdout)["rows"]["tasks"] == 1
    assert "has tasks already" in run("journal", "copy", code=1).stderr


@pytest.mark.parametrize("port", [free_port(), "port"], ids=["closed", "misspelt"])
def test_a_database_that_cannot_be_used_is_one_line_without_its_password(settings, port):
    with Cluster(settings):
        pass

    url = f"postgresql://reach:hunter2@127.0.0.1:{port}/reach"
    [line] = run("journal", "copy", url, code=1).stderr.splitlines()
    assert "the copy failed" in line
    assert "hunter2" not in line


@pytest.mark.parametrize("args", [[], ["sqlite"], ["--config", "absent.yaml"]])
def test_a_copy_needs_somewhere_to_go(settings, args):
    run("journal", "copy", *args, code=2)
