import os
import re
import urllib.request

from agent_reach import Client, Task
from benchmarks.processes import wait_until
from tests.docs.running import AGENT_REACH, in_background, output_of


def demo_once(*args, cwd, **env):
    return output_of([*AGENT_REACH, "demo", "--once", *args], {"COLUMNS": "120", **env}, cwd)


def test_the_demo_shows_a_chain_with_one_trip_back_and_leaves_no_files(tmp_path):
    shown = demo_once(cwd=tmp_path, AGENT_REACH_TOKEN="x", AGENT_REACH_ENDPOINT="not a URL")

    assert re.findall(r"attempt_started +(\w+)", shown) == [
        *("gatherer", "analyst", "gatherer", "analyst", "writer", "writer")
    ]
    assert re.search(r"to gather; blockers: \d+ folders have not been read", shown)
    assert re.search(r"^3 +gatherer +gather +handoff +\S+ +folder: \., \d+ documents", shown, re.M)
    assert re.search(r"^5\.2 +writer +report +done +\S+ +# What is in agent_reach\?", shown, re.M)
    assert "succeeded after 5 hops" in shown
    assert re.findall(r"model_call +parrot (\w+)", shown) == ["done", "failed", "replayed", "done"]
    assert "cost 0.00365; 2 model calls paid and 1 replayed" in shown
    assert re.search(r"Status page: http://127\.0\.0\.1:\d+/", shown)
    assert not list(tmp_path.iterdir())


def test_an_empty_folder_gets_a_report_too(tmp_path):
    shown = demo_once(".", cwd=tmp_path)

    assert "succeeded after 3 hops" in shown
    assert "0 files, with 0 words" in shown
    assert "No words to rank." in shown


def test_odd_files_neither_stop_the_demo_nor_reach_the_terminal(tmp_path):
    folder = tmp_path / "[bold]odd \x1b[31m 文件"
    (folder / "below.md").mkdir(parents=True)
    (folder / "below.md" / "NOTES.TXT").write_text("Straße straße", encoding="utf-8-sig")
    (folder / "binary.txt").write_bytes(b"\xff\x00\x1b" * 100_000)
    (folder / "empty.md").touch()
    (folder / "photo.jpg").write_text("ignored")
    (folder / "loop").symlink_to(folder)
    (folder / "dangling.txt").symlink_to("nowhere")
    (tmp_path / "outside.txt").write_text("ignored")
    (folder / "link.txt").symlink_to(tmp_path / "outside.txt")
    os.mkfifo(folder / "pipe.txt")
    (folder / "locked").mkdir(mode=0)

    shown = demo_once(folder.name, cwd=tmp_path)

    assert "# What is in [bold]odd \N{REPLACEMENT CHARACTER}[31m 文件?" in shown
    assert "3 files, with 2 words" in shown
    assert "| straße | 2 |" in shown
    assert "\x1b" not in shown


def test_the_demo_stays_up_for_other_callers_until_sigterm(tmp_path):
    with in_background([*AGENT_REACH, "demo", "--free-ports"], tmp_path) as demo:
        wait_until(lambda: "Press Ctrl-C" in demo.log, timeout=60)
        urls = dict(re.findall(r"AGENT_REACH_(\w+)=(\S+)", demo.log))
        with urllib.request.urlopen(urls["REGISTRY"]) as page:
            assert b"gatherer" in page.read()
        with Client(urls["ROUTER"]) as client:
            inside = client.submit_task(Task(tags=["gather"], payload={"folder": "caller"}))
            outside = client.submit_task(Task(tags=["gather"], payload={"folder": ".."}))
        assert inside.state == "succeeded"
        assert [each.status for each in outside.attempts] == ["rejected"]

        assert demo.terminate() == 0
        assert demo.log.endswith("Press Ctrl-C to stop.\n")
