import asyncio
import contextlib
import threading
from collections import defaultdict

import pytest

from agent_reach import Hop, Task
from benchmarks.processes import wait_until
from benchmarks.sizes import Stage
from tests.hosting.wire import send


class Site(Stage):
    """Real services whose clock can jump, and a skill that waits at a gate."""

    def __enter__(self):
        super().__enter__()
        self.gate, self.starts, self.ends = threading.Event(), defaultdict(list), []
        self.journal_path = self.dir / "router" / "journal.sqlite"

        @self.agent.skill
        async def gated(hop: Hop) -> str:
            self.starts[hop.task_id].append(hop)
            while not self.gate.is_set():  # noqa: ASYNC110 (a sign from another thread)
                await asyncio.sleep(0.02)
            self.ends.append(hop.task_id)
            return "through"

        return self

    def run(self, args, *more, **options):
        self.set_clock(0)
        args = [
            "tests.system.adversity.skewed" if each == "agent_reach.server" else each
            for each in args
        ]
        return super().run(args, *more, **options)

    def set_clock(self, offset_sec):
        (self.dir / "next-clock").write_text(str(offset_sec))
        (self.dir / "next-clock").replace(self.dir / "clock")

    def ask(self, method, path, body=None):
        return send(self.router_url, method, path, body)

    def offer(self, task_id):
        return self.ask("POST", "/v1/tasks?wait=0", {"task_id": task_id, "skill_id": "gated"})

    def in_mid_handler(self, **fields):
        task_id = self.client.submit_task(Task(skill_id="gated", **fields), wait=0).task_id
        wait_until(lambda: task_id in self.starts)
        return task_id

    def check_well(self, *accepted):
        """Each accepted task runs once, to its end, and new work is done."""
        self.gate.set()
        for task_id in accepted:
            record = self.client.wait(task_id, 60)
            assert (record.state, len(self.starts[task_id])) == ("succeeded", 1)
        assert self.succeed(skill_id="gated").output == "through"


@pytest.fixture
def deploy():
    with contextlib.ExitStack() as exits:
        yield lambda **settings: exits.enter_context(Site(settings))
