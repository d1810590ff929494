"""The tutorial, followed as a reader would: one shell, and its own files, commands and links.

In a `console` block, the lines after a command are all that it prints. `…` stands for any text, and
alone on a line for any lines. `HOLD_ID` is copied from the output that first shows it.
"""

import os
import re
import signal
import subprocess
import time
import urllib.request

import pytest

from benchmarks.ports import free_port
from benchmarks.processes import ROOT
from tests.docs.running import ON_PATH

TUTORIAL = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
# The page tells its reader to repeat these until what they have started is up.
REPEATABLE = "agent-reach agents", "agent-reach inbox"
STEP = re.compile(
    r"Save this as `(?P<name>\S+)`:\n\n```\w+\n(?P<content>.*?)^```$"
    r"|^```console\n(?P<session>.*?)^```$"
    r"|^\| <(?P<url>\S+)> \|(?P<promise>[^\n]*)",
    re.M | re.S,
)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.M)


class Shell:
    def __init__(self, folder, env):
        self.bash = subprocess.Popen(
            ["bash"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=os.environ | env,
            encoding="utf-8",
            start_new_session=True,
        )

    def run(self, command):
        self.bash.stdin.write(f"{{ {command}\n}} </dev/null; echo END-OF-OUTPUT\n")
        self.bash.stdin.flush()
        lines = []
        while (line := self.bash.stdout.readline()) not in ("END-OF-OUTPUT\n", ""):
            if not re.match(r"bash: line \d+: +\d+ Killed", line):  # the shell's own report
                lines.append(line)
        return "".join(lines)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        os.killpg(self.bash.pid, signal.SIGKILL)
        self.bash.communicate()


def pattern_of(shown):
    def pattern_of_line(line):
        return ".*".join(map(re.escape, re.split(" *… *", line))) + r" *\n"

    lines = (r"(?:.*\n)*?" if line == "…" else pattern_of_line(line) for line in shown.splitlines())
    first = "".join(lines).replace("HOLD_ID", r"(?P<hold>\w+)", 1)
    return re.compile(first.replace("HOLD_ID", "(?P=hold)"))


def follow(shell, command, shown):
    expected, deadline = pattern_of(shown), time.monotonic() + 60
    while not (match := expected.fullmatch(printed := shell.run(command))):
        assert command in REPEATABLE and time.monotonic() < deadline, f"$ {command}\n{printed}"
        time.sleep(0.2)
    return match.groupdict()


@pytest.mark.long
@pytest.mark.timeout(300)
def test_the_tutorial_can_be_followed_from_its_first_command_to_its_last(tmp_path):
    registry, router, outside = (f"127.0.0.1:{free_port()}" for _ in range(3))
    page = TUTORIAL.replace("127.0.0.1:9000", outside).replace("127.0.0.1:8700", registry)
    listen = f"registry: {{listen: '{registry}'}}\nrouter: {{listen: '{router}'}}\n"
    env = ON_PATH | {
        "AGENT_REACH_REGISTRY": f"http://{registry}",
        "AGENT_REACH_ROUTER": f"http://{router}",
        "PORT": outside.partition(":")[2],
        "COLUMNS": "200",
    }
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    copied, opened = {"hold": "HOLD_ID"}, []

    with Shell(tmp_path, env) as shell:
        for step in STEP.finditer(page):
            if name := step["name"]:
                extra = listen if name == "server.yaml" else ""
                (tmp_path / "refunds" / name).write_text(step["content"] + extra)
            elif url := step["url"]:
                with urllib.request.urlopen(url) as reply:
                    html = reply.read().decode()
                for word in re.findall("`(.*?)`", step["promise"]):
                    assert word in html, url
                opened.append(url)
            else:
                for command, shown in COMMAND.findall(step["session"]):
                    copied |= follow(shell, command.replace("HOLD_ID", copied["hold"]), shown)

        assert shell.run("wait; jobs -r") == "", "its last command ends all that it started"
    assert len(opened) == 4
