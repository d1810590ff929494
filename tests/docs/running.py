"""Running what a reader would run."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.processes import ROOT, Process

AGENT_REACH = [sys.executable, "-c", "from agent_reach_cli import main; main()"]
# As in an activated environment, where `python` and `agent-reach` are its own.
ON_PATH = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def output_of(args, env=None, cwd=ROOT):
    """The program must succeed, and say nothing on stderr."""
    done = subprocess.run(
        args, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=100
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def in_background(args, folder, env=None):
    process = Process(args, folder / "output.log", os.environ | (env or {})).start()
    try:
        yield process
    finally:
        process.kill()
