import contextlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_reach import Client, Task
from benchmarks.processes import Deployment, Ledger, wait_until


class Site(Deployment):
    """A deployment, with the agents of `agent.py` and the means to watch them."""

    def __enter__(self):
        super().__enter__()
        self.starts = Ledger(self.dir / "starts")
        self.client = Client(self.router_urls)
        self._agent_count = 0
        return self

    def __exit__(self, *exc_info):
        if hasattr(self, "client"):
            self.client.close()
        super().__exit__()

    def agents(self, **transports):
        module = "tests.system.crashes.agent"
        started = [self.python("-m", module, *each, self.dir) for each in transports.items()]
        self._agent_count += len(started)
        wait_until(lambda: len(self.instances()) == self._agent_count, timeout=60)
        return started

    def in_mid_handler(self, skill_id, count):
        """Futures of new tasks, each of whose handlers has started and waits at the gate."""
        expected = self.starts.counts().total() + count
        task = Task(skill_id=skill_id)
        futures = [self.client.submit_task(task, callback=lambda _: None) for _ in range(count)]
        wait_until(lambda: self.starts.counts().total() == expected)
        return futures

    def open_gate(self, name=None):
        (self.dir / (f"gate-{name}" if name else "gate")).touch()

    def freeze_between_commits(self, router):
        """SQLite has one writer, so a router that froze in mid-commit would hold up all others."""
        journal = sqlite3.connect(self.dir / "router" / "journal.sqlite", timeout=20)
        with contextlib.closing(journal):
            journal.execute("BEGIN IMMEDIATE")
            router.freeze()

    @contextlib.contextmanager
    def steady_load(self, callers=16):
        """Gives the list of results, which grows. The load runs well before and after the block."""
        records, enough = [], threading.Event()

        def call():
            while not enough.is_set():
                records.append(self.client.submit_task(Task(skill_id="quick")))

        def let_it_run():
            target = len(records) + 5 * callers
            wait_until(lambda: len(records) >= target, timeout=40)

        with ThreadPoolExecutor(callers) as pool:
            calls = [pool.submit(call) for _ in range(callers)]
            try:
                let_it_run()
                yield records
                let_it_run()
            finally:
                enough.set()
        for each in calls:
            each.result()


@pytest.fixture
def deploy():
    with contextlib.ExitStack() as exits:

        def deploy(routers=1, ttl_sec=90, **router):
            settings = {"registry": {"ttl_sec": ttl_sec}, "router": {"lease_sec": 1, **router}}
            return exits.enter_context(Site(settings, routers))

        yield deploy
