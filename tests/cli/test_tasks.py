import json
import re
import threading

import pytest

from agent_reach import Handoff, Hop, Task
from tests.cli.conftest import NASTY, assert_harmless, run

ONE_ATTEMPT = pytest.mark.settings({"router": {"max_attempts": 1}})


def test_progress_goes_to_stderr_and_only_the_output_to_stdout(cli, worker):
    @worker.skill
    def chat(hop: Hop) -> str:
        hop.stream("to be")
        hop.log("half way")
        return "or not"

    result = cli("submit", "chat")

    assert result.stdout == "or not\n"
    assert "worker runs chat (by tags)\n| to be\n" in result.stderr
    assert "half way" in result.stderr
    assert cli("submit", "chat", "--quiet").output == "or not\n"


def test_a_payload_arrives_exactly_from_the_line_a_file_or_stdin(cli, worker, tmp_path):
    payload = {"big": 2**80 + 1, "one": 1, "float": 1.0, "text": "文" + NASTY}
    text = json.dumps(payload)
    (tmp_path / "bom.json").write_text(text + "\r\n", "utf-8-sig")
    (tmp_path / "wide.json").write_text(text, "utf-16")

    for given in (text, f"@{tmp_path}/bom.json", f"@{tmp_path}/wide.json", "-"):
        result = cli("submit", "echo", "-p", given, "--json", stdin=text)
        assert repr(json.loads(result.stdout)["output"]) == repr(payload)
        assert result.stderr == ""
        assert_harmless(result.stdout)


def test_options_replace_the_fields_of_a_whole_task(cli, worker):
    whole = json.dumps({"tags": ["echo"], "payload": 1, "priority": 7})

    request = cli.json("submit", "--task", whole, "-p", "null", "--id", "t")["request"]

    assert request == {"task_id": "t", "tags": ["echo"], "payload": None, "priority": 7}


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["submit"], "give tags, --skill, --intent or --flow"),
        (["submit", "a", "-p", "{'a': 1}"], "line 1 column 2"),
        (["submit", "a", "-p", "[1e999]"], "1e999 is not a number"),
        (["submit", "a", "-p", "NaN"], "NaN is not a number"),
        (["submit", "a", "-p", '{"a": 1, "a": 2}'], "given twice"),
        (["submit", "a", "-p", "@missing.json"], "cannot read missing.json"),
        (["submit", "a", "-p", "-", "--context", "-"], "only one option can read stdin"),
        (["submit", "a", '{"a": 1}'], "put --payload before it"),
        (["submit", "a", "--id", "a b"], "/task_id"),
        (["submit", "a", "--wait", "nan"], "a number of seconds"),
        (["tasks", "--since", "lately"], "such as 15m"),
        (["tasks", "show", "\udcff"], "not valid text"),
        (["tasks", "show", ""], "not an id"),
        (["tasks", "--router", "localhost:1"], "must start with http://"),
        (["tasks", "--router", "http://[x"], "is not a URL"),
        (["resolve", "t", "h"], "exactly one of"),
        (["check", "--since", "1h"], "needs --manifest"),
        (["token", "a/b"], "/id"),
        (["agnets"], "No such command"),
    ],
)
def test_bad_input_is_named_before_anything_is_sent(args, complaint):
    result = run(*args, code=2)

    assert complaint in result.stderr
    assert result.stdout == ""


def test_a_task_is_placed_by_price_by_key_or_by_intent(cli, cluster, worker):
    def offer(name, cost):
        @cluster.agent(name).skill(cost=cost)
        def quote() -> str:
            return name

    for name, cost in (("dear", 9), ("cheap", 1), ("middling", 5)):
        offer(name, cost)

    assert cli("submit", "quote", "--policy", "cheapest").stdout == "cheap\n"
    assert len({cli("submit", "quote", "--affinity-key", "k").stdout for _ in range(8)}) == 1
    shown = cli("submit", "-i", "count the words", "-p", '{"text": "a b"}')
    assert re.search(r"worker runs count \(by lexical, [01]\.\d\d\)", shown.stderr)


def test_route_and_submit_say_which_field_fits_nobody(cli, worker):
    assert cli.json("route", "count", "-p", '{"text": "a"}')["agent_id"] == "worker"
    assert "worker/count: /text" in cli("route", "count", "-p", '{"text": 1}', code=1).stdout
    assert cli.json("tasks") == []

    result = cli("submit", "count", "-p", '{"text": 1}', code=1)

    assert "worker/count: /text" in result.stderr
    assert result.stdout == ""


@ONE_ATTEMPT
def test_one_command_shows_the_failing_hop_of_four_and_its_traceback(cli, cluster):
    faults = [ZeroDivisionError("no rows to average")]
    for name, after in [("one", "two"), ("two", "three"), ("three", "four")]:
        _offer(cluster, name, after)

    @cluster.agent("four", tags=["four"]).skill
    def send_report() -> str:
        if faults:
            raise faults.pop()
        return "sent"

    task_id = cli.json("submit", "one", code=1)["task_id"]
    shown = cli("tasks", "show", task_id).stdout

    ending = shown[shown.index("\nHops\n") :]
    assert 'Payload of hop 4\n  {"for": "four"}' in ending
    assert "Hop 4 failed: four running send_report, 1 attempt" in ending
    assert "raise faults.pop()" in ending
    assert ending.endswith("ZeroDivisionError: no rows to average\n")
    assert cli.json("tasks", "show", task_id)["events"][-1]["type"] == "finished"
    assert cli("tasks", "retry", task_id).stdout == "sent\n"


def _offer(cluster, name, after):
    @cluster.agent(name, tags=[name]).skill
    def step() -> Handoff[dict[str, str]]:
        return Handoff({"for": after}, tags=[after])


def test_lists_fit_80_columns_filter_and_keep_ids_whole(cli, client, worker):
    held = client.submit_task(Task(tags=["pay"])).task_id
    lost = client.submit_task(Task(tags=["x" * 100])).task_id

    lines = cli("tasks", "list").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["task", lost, held]
    assert max(map(len, lines)) <= 80
    assert [each["task_id"] for each in cli.json("tasks", "--state", "unrouted")] == [lost]
    assert [each["task_id"] for each in cli.json("tasks", "--tag", "pay", "--since", "1h")] == [
        held
    ]
    assert cli.json("tasks", "--since", "2999-01-01") == []
    assert "Only the newest 1 " in cli("tasks", "-n", 1).stderr

    long_id = client.submit_task(Task(task_id="a-b." * 32, tags=["pay"])).task_id
    for args in (["tasks"], ["tasks", "show", long_id], ["inbox"]):
        assert long_id in cli(*args, env={"COLUMNS": "30"}).stdout


def test_a_long_timeline_and_a_long_value_are_cut_until_asked_for(cli, worker):
    @worker.skill
    def chatter(hop: Hop) -> list[int]:
        for number in range(60):
            hop.log(f"line {number}.")
        return list(range(1000, 1100))

    cli("submit", "chatter", "--id", "t")
    short, full = cli("tasks", "show", "t").stdout, cli("tasks", "show", "t", "--full").stdout

    assert "23 earlier events" in short
    assert ("line 0." in short, "1099" in short) == (False, False)
    assert ("line 0." in full, "1099" in full) == (True, True)


def test_a_task_is_left_running_paused_resumed_and_cancelled(cli, worker):
    gate = threading.Event()

    @worker.skill
    def slow() -> Handoff[int]:
        gate.wait(30)
        return Handoff(1, tags=["pay"])

    assert "tasks watch t" in cli("submit", "slow", "--id", "t", "--wait", 0.05, code=3).stderr
    assert "before its next hop" in cli("tasks", "pause", "t").stderr
    gate.set()
    assert "agent-reach tasks resume t" in cli("tasks", "watch", "t", code=3).stderr
    cli("tasks", "resume", "t")
    assert cli.json("tasks", "watch", "t", code=3)["state"] == "awaiting_approval"
    assert cli("tasks", "cancel", "t").stdout == "Task t  cancelled\n"
    cli("tasks", "watch", "t", code=1)
    assert "cannot resume" in cli("tasks", "resume", "t", code=4).stderr
    cli("tasks", "show", "other", code=4)


@ONE_ATTEMPT
def test_no_text_from_an_agent_or_a_caller_acts_on_the_terminal(cli, client, worker):
    @worker.skill(description=NASTY)
    def shout(hop: Hop) -> str:
        hop.log(NASTY)
        hop.stream(NASTY)
        hop.progress({NASTY: NASTY})
        raise ValueError(NASTY)

    nasty = json.dumps(NASTY)
    client.reach("bank", "wire", {"memo": NASTY})
    for result in (
        cli("submit", "shout", "--id", "t", "--context", f'{{"goal": {nasty}}}', code=1),
        cli("submit", "echo", "-p", nasty),
        cli("submit", "pay", "-p", nasty, code=3),
        cli("route", NASTY, code=1),
        cli("tasks", "show", "t", "--full"),
        cli("tasks", "show", NASTY, code=4),
        cli("tasks", env={"COLUMNS": "200"}),
        cli("inbox"),
        cli("agents", "worker"),
    ):
        assert_harmless(result.output_bytes.decode())


def test_streamed_text_cannot_pass_for_the_commands_own_lines(cli, cluster):
    @cluster.agent().skill
    def talk(hop: Hop) -> None:
        hop.stream("one\n\nTask t  succ")
        hop.stream("eeded\n")

    assert "\n| one\n| \n| Task t  succeeded\n" in cli("submit", "talk").stderr
