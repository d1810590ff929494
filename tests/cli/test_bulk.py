from agent_reach import Task
from tests.cli.conftest import NASTY, assert_harmless


def unrouted(client, *payloads):
    return [client.submit_task(Task(tags=["echo"], payload=each)).task_id for each in payloads]


def test_tasks_are_searched_and_grouped(cli, client):
    acme, _ = unrouted(client, "ACME", "other")
    client.submit_task(Task(tags=[NASTY]))

    found = cli.json("tasks", "-s", "acme", "--state", "failed", "--state", "unrouted")
    largest = cli.json("tasks", "causes")["items"][0]

    assert [each["task_id"] for each in found] == [acme]
    assert len(cli.json("tasks", "--cause", largest["cause"])) == largest["count"] == 2
    assert_harmless(cli("tasks", "causes", env={"COLUMNS": "400"}).stdout)


def test_a_bulk_retry_shows_its_count_and_asks_first(cli, client, monkeypatch):
    first, *_ = unrouted(client, "acme", "acme", "other")
    retry = "bulk", "tasks", "retry", "-s", "acme"

    assert "give ids, or a filter" in cli(*retry[:3], "--yes", code=2).stderr
    assert "Would retry: 2 tasks, of 2 found." in cli(*retry, "--dry-run").stdout
    assert "add --yes" in cli(*retry, code=2).stderr
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True, raising=False)
    assert "Would retry: 2 tasks" in cli(*retry, stdin="n\n", code=1).stderr
    assert len(client.list_tasks()) == 3
    assert "is done: 2 done, 0 skipped, 0 left" in cli(*retry, stdin="y\n").stdout

    [job] = cli.json("bulk")
    assert client.get_task(first).retried_as in cli("bulk", "items", job["job_id"]).stdout
    assert "1 already_retried" in cli(*retry[:3], first).stdout
    assert (
        cli.json("bulk", "stop", job["job_id"]) == cli.json("bulk", "watch", job["job_id"]) == job
    )


def test_dead_letters_are_sent_again_by_a_filter(cli, client, target):
    target.status = 429
    for name in ("acme", "other"):
        client.reach("bank", "note", {"for": name}, check=False)
    target.status = 200

    assert cli.json("calls", "causes")["items"][0]["count"] == 2
    job = cli.json("bulk", "calls", "retry", "--action", "note", "-s", "acme", "--yes")

    [call] = cli.json("calls", "-s", "acme")
    assert (job["done"], client.get_call(call["call_id"], wait=30).state) == (1, "delivered")
    assert target.received[2:] == [{"for": "acme"}]
    target.status = 429
    again = cli("bulk", "calls", "retry", "--action", "note", "--yes", code=1)
    assert "1 failed, 0 skipped, 0 left" in again.stdout
