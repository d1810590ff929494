import json

import pytest
import yaml

from agent_reach import Handoff, Task
from agent_reach.testing import Cluster
from tests.cli.conftest import run

IDENTITY = "agents: [{id: a, token: secret}]\n"
ELSEWHERE = "postgresql://reach:a%40b%2F@db/reach?sslmode=verify-full&sslrootcert=gone.pem"


@pytest.mark.parametrize(
    ("content", "options", "complaint"),
    [
        ("router:\n  max_atempts: 2", [], "line 2: router: unknown key 'max_atempts'"),
        ("router: {listen: '0.0.0.0:1'}", [], "open to all"),
        (IDENTITY, ["--only", "router"], "needs `service_token`"),
        ("router: {listen: '127.0.0.1:8700'}", [], "different ports"),
        ("data_dir: server.yaml/below", [], "not a folder"),
        ("router: {journal: 'postgresql://reach:ab/cd@db/reach'}", [], "write / as %2F"),
        ("router: {journal: 'postgresql://reach:12/cd@db/reach'}", [], "write / as %2F"),
        ("router: {journal: 'postgresql://reach:a@b@db/reach'}", ["--elsewhere"], "@ as %40"),
        ("router: {journal: 'postgresql://db/reach?sslmode=sure'}", [], "`sslmode` must be"),
        (f"router: {{journal: '{ELSEWHERE}'}}", [], "sslrootcert cannot be read"),
        ("router: {policies: {mine: 'no_such_module:rank'}}", [], "no_such_module"),
    ],
)
def test_check_finds_what_would_stop_a_start(tmp_path, content, options, complaint):
    (file := tmp_path / "server.yaml").write_text(content)

    result = run("check", file, *options, "--json", code=1)

    assert complaint in json.loads(result.stdout)["error"]
    assert complaint in result.stderr


def test_check_passes_a_good_file_and_makes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "cannot read server.yaml" in run("check", code=1).stderr
    (file := tmp_path / "server.yaml").write_text(IDENTITY, "utf-8-sig")

    shown = run("check").stdout

    assert "server.yaml is good" in shown
    assert "secret" not in shown
    assert list(tmp_path.iterdir()) == [file]
    file.write_text(f"data_dir: server.yaml/below\nrouter:\n  journal: {ELSEWHERE}")
    run("check", "--config", file, "--elsewhere")


def test_a_new_token_works_with_the_lines_that_come_with_it():
    made = run("token", "alice", "--role", "operator")
    assert made.stdout.strip() not in made.stderr

    with Cluster(yaml.safe_load(made.stderr)) as cluster:
        run("inbox", env=cluster.env | {"AGENT_REACH_TOKEN": made.stdout})
        assert "is not set" in run("inbox", env=cluster.env, code=4).stderr
        other = json.loads(run("token", "--json").stdout)["token"]
        wrong = run("agents", env=cluster.env | {"AGENT_REACH_TOKEN": other}, code=4)
        assert "is not one" in wrong.stderr


def manifest(**skills):
    listed = [
        {"skill_id": name, "input_schema": given, "output_schema": returned}
        for name, (given, returned) in skills.items()
    ]
    return json.dumps({"agent_id": "worker", "skills": listed})


def refusals(cli, text):
    found = cli.json("check", "--manifest", "-", stdin=text, code=1)["refusals"]
    return {(r["task_id"], r["hop"], r["side"], r["errors"][0]["pointer"]) for r in found}


NEEDS_N = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}


def test_new_schemas_are_tried_on_first_and_later_hops_and_on_outputs(cli, client, worker):
    client.submit_task(Task(task_id="good", tags=["echo"], payload={"n": 1}))
    client.submit_task(Task(task_id="first", tags=["echo"], payload={"n": "1"}))
    client.submit_task(Task(task_id="later", tags=["relay"], payload={"to": "echo", "send": {}}))
    stricter = manifest(echo=(NEEDS_N, {}), relay=({}, NEEDS_N), new=({}, {}))

    assert refusals(cli, stricter) == {
        ("first", 1, "payload", "/n"),
        ("later", 1, "output", "/n"),
        ("later", 2, "payload", "/n"),
    }
    assert refusals(cli, manifest(echo=({}, {}))) == {("later", 1, "payload", "")}
    shown = cli("check", "--manifest", "-", stdin=stricter, code=1).stdout
    assert "echo: 2 payloads refused at /n" in shown
    assert "Nothing is recorded for: new" in shown
    today = json.dumps(cli.json("agents")[0])
    assert "4 payloads and 4 outputs from 3 tasks: all fit" in (
        cli("check", "--manifest", "-", stdin=today).stdout
    )


def test_a_handoffs_own_payload_counts_and_not_its_output(cli, client, cluster, worker):
    @cluster.agent("sender").skill
    def send() -> Handoff[dict[str, int]]:
        return Handoff({"n": 1}, tags=["echo"], payload={"n": "own"})

    client.submit_task(Task(task_id="t", tags=["send"]))

    assert refusals(cli, manifest(echo=(NEEDS_N, {}))) == {("t", 2, "payload", "/n")}


def test_a_retrys_payload_is_found_in_the_task_that_it_retries(cli, client, worker):
    client.submit_task(Task(task_id="t", tags=["relay"], payload={"to": "late", "send": {}}))

    @worker.skill
    def late() -> int:
        return 1

    retry = client.retry("t").task_id

    assert refusals(cli, manifest(late=(NEEDS_N, {}), relay=(False, {}))) == {
        ("t", 1, "payload", ""),
        (retry, 2, "payload", "/n"),
    }


def test_no_history_is_not_called_a_fit_and_a_bad_manifest_is_named(cli):
    assert "Nothing was checked" in cli("check", "--manifest", "-", stdin=manifest()).stdout
    for text, complaint in [
        (manifest(a=({"type": "text"}, {})), "/skills/0/input_schema/type"),
        (manifest(a=({}, {"$ref": "#/nowhere"})), "/skills/0/output_schema"),
        ('{"agent_id": "a"}', "/skills"),
    ]:
        assert complaint in cli("check", "--manifest", "-", stdin=text, code=2).stderr


def test_check_warns_of_a_model_target_that_a_request_would_trip_on(tmp_path, monkeypatch):
    monkeypatch.setattr("agent_reach_cli.model_check.find_spec", lambda name: None)
    target = {"id": "llm", "api": "openai", "base_url": "http://127.0.0.1:1/v1/chat/completions"}
    target |= {"models": ["small-1", "large"], "prices": {"small*": {"input": 1}}}
    (path := tmp_path / "server.yaml").write_text(yaml.safe_dump({"targets": [target]}))

    result = run("check", path, env={"COLUMNS": "300"})

    assert "llm (openai)" in result.stdout
    assert "should end before /chat/completions" in result.stderr
    assert "no price for large, so" in result.stderr
