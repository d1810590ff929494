import re

import pytest

from agent_reach import Task


def test_erase_takes_a_tree_or_an_end_user_and_says_how_much(cli, client, worker):
    for task_id, name in (("a", "kim"), ("b", "kim"), ("c", "lee")):
        client.submit_task(Task(task_id=task_id, skill_id="pay", payload="hush", on_behalf_of=name))
    client.reach("bank", "note", {"text": "hush"}, task_id="c")

    assert cli("erase", "--on-behalf-of", "kim").stdout == "Erased 2 tasks and 0 calls.\n"
    for name in ("Lee", "kim"):
        missed = cli("erase", "--on-behalf-of", name, code=1)
        assert not missed.stdout and f"exactly the name '{name}'" in missed.stderr
    assert "hush" in cli("tasks", "show", "c").stdout
    assert cli("erase", "c").stdout == "Erased 1 task and 1 call.\n"
    shown = cli("tasks", "show", "c").stdout
    assert "hush" not in shown and re.search(r"erased +by ", shown)
    assert cli.json("erase", "c")["state"] == "erased"
    assert "no task" in cli("erase", "d", code=4).stderr


@pytest.mark.parametrize(
    "args",
    [[], ["a", "--on-behalf-of", "kim"], ["a", "--identity", "x"], ["--on-behalf-of", ""], [""]],
)
def test_erase_refuses_to_guess_what_is_meant(cli, args):
    cli("erase", *args, code=2)
