"""Runs a story in a process of its own, with loopback as its only network if the machine allows."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys

from benchmarks.processes import ROOT

UNSHARE = [
    "unshare",
    "-rn",
    "sh",
    "-c",
    'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"',
    "-",
]
NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}


@functools.cache
def namespace():
    with contextlib.suppress(FileNotFoundError):
        if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0:
            return UNSHARE
    return []


def run_offline(story, *args):
    """The JSON that the module `story` prints."""
    command = [*namespace(), sys.executable, "-m", f"{__package__}.{story}", *map(str, args)]
    options = {"cwd": ROOT, "env": os.environ | NO_TELEMETRY, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            output, _ = process.communicate()
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # with all that it has started
            raise
    assert process.returncode == 0
    return json.loads(output)
