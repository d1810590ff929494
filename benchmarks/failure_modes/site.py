"""What every scenario starts from: a deployment, its agents, an outside system and the count."""

import contextlib
import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from agent_reach import AgentReachError, Client, Task
from agent_reach.net.threads import LoopThread
from benchmarks.processes import Deployment, Ledger, wait_until
from benchmarks.wire import Wire

TIMEOUT_SEC = 360  # longer than a task's default deadline


class Tally(NamedTuple):
    accepted: int
    succeeded: int
    lost: int  # should have succeeded, and did not
    doubled: int  # tasks whose side effect happened more than once
    remark: str = ""

    @classmethod
    def of(cls, accepted, succeeded, effects):
        doubled = sum(count > 1 for count in effects.values())
        return cls(accepted, succeeded, accepted - succeeded, doubled)

    def saying(self, remark):
        return self._replace(remark=remark)


class Site(Deployment):
    """A deployment, with a client and the agent of `worker.py`."""

    def __init__(self, settings=None, token=None, **counts):
        super().__init__(settings, **counts)
        self._token, self._submitted = token, 0

    def __enter__(self):
        super().__enter__()
        self.starts, self._ready = Ledger(self.dir / "starts"), Ledger(self.dir / "ready")
        self.provider_down = self.dir / "provider-down"
        self.client = Client(self.router_urls, token=self._token)
        return self

    def agent(self, instances=1, **options):
        """See `worker.serve` for the options."""
        expected = self._ready.counts().total() + instances
        options = json.dumps({"token": self._token, **options})
        process = self.python("-m", "benchmarks.failure_modes.worker", self.dir, options)
        wait_until(lambda: self._ready.counts().total() >= expected, timeout=60)
        return process

    def tasks(self, count, skill_id, **payload):
        """Each has a number of its own."""
        numbers = range(self._submitted, self._submitted + count)
        self._submitted += count
        return [Task(skill_id=skill_id, payload={"number": each, **payload}) for each in numbers]

    def submit(self, count, skill_id, **payload):
        tasks = self.tasks(count, skill_id, **payload)
        return [self.client.submit_task(each, wait=0).task_id for each in tasks]

    def ends(self, task_ids):
        """The records, each when it is final or the time is up."""
        deadline, records = time.monotonic() + TIMEOUT_SEC, []
        for task_id in task_ids:
            with contextlib.suppress(AgentReachError):
                records.append(self.client.wait(task_id, max(deadline - time.monotonic(), 0)))
        return records

    def tally(self, task_ids, effects=None):
        """`effects` lists what was done, by task. By default, that is its handler's start."""
        succeeded = sum(each.state == "succeeded" for each in self.ends(task_ids))
        effects = self.starts.counts() if effects is None else Counter(effects)
        return Tally.of(len(task_ids), succeeded, effects)


@contextlib.contextmanager
def outside(delay_sec=0, **action):
    """A target or a webhook's receiver. `seen` has each request's number, or its task's id."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append(body["data"]["task_id"] if "data" in body else body["number"])
            time.sleep(delay_sec)
            with contextlib.suppress(OSError):
                self.send_response(204)
                self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(1024)
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.target = {"id": "outside", "base_url": server.url, "actions": {"do": action}}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def shop(kind=Site, **action):
    """A site whose tasks act on an outside system. Gives it, and the list of what was done."""
    with outside(**action) as system, kind({"targets": [system.target]}) as site:
        yield site, system.seen


@contextlib.contextmanager
def wire_to(port):
    """A `Wire` on a thread of its own, and the function that runs its coroutines there."""
    with contextlib.closing(LoopThread("wire")) as thread:
        wire = thread.call(Wire(port).__aenter__())
        try:
            yield wire, thread.call
        finally:
            thread.call(wire.__aexit__())
