"""How long `agent-reach dev` takes from a save to the result of a task that follows it at once.

python -m benchmarks.dev
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agent_reach import Task
from agent_reach.testing import Cluster

SAVES = 10
AGENT = """
from agent_reach import AgentRuntime

agent = AgentRuntime("edited")
agent.skill("which")(lambda: {number})
"""


def seconds_to_serve(number, source, client):
    began = time.monotonic()
    source.write_text(AGENT.format(number=number))
    served = client.submit_task(Task(skill_id="which", on_unrouted="wait")).output_as(int)
    if served != number:
        sys.exit(f"the task after save {number} was served by the code of save {served}")
    return time.monotonic() - began


def seconds_to_import():
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", "import agent_reach"], check=True)
    return time.monotonic() - began


def main():
    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        source, client = Path(folder, "edited.py"), cluster.client()
        source.write_text(AGENT.format(number=0))
        command = [sys.executable, "-c", "from agent_reach_cli import main; main()", "dev", source]
        env = os.environ | cluster.env
        with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL) as dev:
            try:
                _, *times = (seconds_to_serve(it, source, client) for it in range(SAVES + 1))
            finally:
                dev.terminate()
    median, bare = statistics.median(times), min(seconds_to_import() for _ in range(3))
    print(f"From a save to a result: median {median:.2f} s, longest {max(times):.2f} s")
    print(f"That is {median / bare:.1f} times a bare `import agent_reach` ({bare:.2f} s)")


if __name__ == "__main__":
    main()
