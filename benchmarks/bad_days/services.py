"""Bad days for the services, their database, their settings and the processes of the SDK.

Each runs real processes with default settings. Run as a program, this module is the days' agent:
`python -m benchmarks.bad_days.services LEDGER_PATH [forked | pool]`.
"""

import asyncio
import contextlib
import json
import os
import resource
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import get_context

import yaml
from msgspec.structs import replace

from agent_reach import AgentReachError, AgentRuntime, Client, Hop, Task, Unavailable
from benchmarks.processes import Deployment, Ledger, family, wait_until
from benchmarks.servers import Postgres, Standby

_PATIENCE_SEC = 180


def router_stopped_during_slow_calls():
    """One of two routers gets SIGTERM while 20 tasks wait for calls that take 25 s."""
    with _outside(25) as system, _Site({"targets": [system.target]}, routers=2) as site:
        site.agent()
        task_ids = site.submit(20, "call")
        wait_until(lambda: len(system.seen) == 20)
        began = time.monotonic()
        site.routers[0].terminate(_PATIENCE_SEC)
        remark = f"it stopped in {time.monotonic() - began:.0f} s"
        result = site.tally(task_ids, Counter(system.seen))
        return result | {
            "remark": f"{remark}; {len(site.client.list_calls(state='unknown'))} unknown"
        }


def router_away_during_first_calls():
    """The only router is away for 12 s, just as a new agent makes its first 20 calls."""
    with _outside() as system, _Site({"targets": [system.target]}) as site:
        site.agent()
        task_ids = site.submit(20, "call", after_sec=2)
        wait_until(lambda: site.starts.counts().total() == 20)
        site.router.kill()
        time.sleep(14)
        site.router.start()
        result = site.tally(task_ids, Counter(system.seen))
        return result | {"remark": f"{site.starts.counts().total()} handlers were started"}


def database_failover():
    """PostgreSQL's primary goes silent under 200 tasks, and its standby is promoted."""
    with Postgres() as primary, Standby(primary) as standby:
        primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.sql("SELECT pg_reload_conf()")
        hosts = f"127.0.0.1:{primary.port},127.0.0.1:{standby.port}"
        journal = f"postgresql://reach@{hosts}/postgres?target_session_attrs=read-write"
        with _Site({"router": {"journal": journal}}, routers=2) as site:
            site.agent()
            task_ids = site.submit(200, "work", for_sec=2)
            with _frozen(primary.popen.pid):
                began = time.monotonic()
                standby.sql("SELECT pg_promote()")
                task_ids += site.submit(1, "work")
                remark = f"new work was accepted after {time.monotonic() - began:.0f} s"
                return site.tally(task_ids) | {"remark": remark}


def database_away_at_start():
    """The router restarts with 100 tasks open, and its database comes back 15 s later."""
    with Postgres() as database, _Site({"router": {"journal": database.new_journal()}}) as site:
        site.agent()
        task_ids = site.submit(100, "work", for_sec=5)
        site.router.kill()
        database.stop()
        site.router.start(wait=False)
        time.sleep(15)
        database.start()
        site.router.wait_until_ready()
        return site.tally(task_ids)


def caller_gives_up():
    """The router is away for longer than 20 callers wait, and they submit their tasks again."""

    def submit_twice(task):
        try:
            return site.client.submit_task(task).task_id
        except Unavailable as error:
            is_back.wait()
            return site.client.submit_task(replace(task, task_id=error.task_id)).task_id

    is_back = threading.Event()
    with _Site() as site, ThreadPoolExecutor(20) as callers:
        site.agent()
        task_ids = callers.map(submit_twice, _tasks(20, "work", for_sec=5))
        try:
            wait_until(lambda: site.starts.counts().total() == 20)
            site.router.kill()
            time.sleep(65)
            site.router.start()
        finally:
            is_back.set()
        return site.tally(list(task_ids))


def forked_workers():
    """An agent is made, then started in three forked workers, which share 300 tasks."""
    with _Site() as site:
        site.agent("forked", instances=3)
        result = site.tally(site.submit(300, "work", for_sec=0.1))
        return result | {"remark": f"{len(site.instances())} instances"}


def agent_with_a_process_pool_killed():
    """An agent is killed with 10 hops in its process pool, which lives on. Another takes them."""
    with _Site() as site:
        doomed = site.agent("pool")
        task_ids = site.submit(10, "work")
        wait_until(lambda: site.starts.counts().total() == 10)
        site.agent(instances=2)
        orphans = family(doomed.popen.pid).keys() - {doomed.popen.pid}
        began = time.monotonic()
        doomed.kill()
        try:
            result = site.tally(task_ids, site.starts.counts() - Counter(map(str, range(10))))
        finally:
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
        return result | {"remark": f"failover took {time.monotonic() - began:.1f} s"}


def odd_webhook():
    """One webhook's password is not Latin-1, and another's URL cannot be sent to at all."""
    with _outside() as odd, _outside() as plain:
        urls = odd.url.replace("//", "//kim:密码@"), odd.url.replace("//", "//a%3Ab:c@"), plain.url
        with _Site({"webhooks": [{"url": url, "secret": "secret"} for url in urls]}) as site:
            site.agent()
            task_ids = site.submit(200, "work")
            with contextlib.suppress(TimeoutError):
                wait_until(lambda: len(odd.seen) >= 200 and len(plain.seen) >= 200)
    heard = set(odd.seen) & set(plain.seen)
    return _result(len(task_ids), len(heard), Counter(plain.seen))


def unclosed_clients():
    """A program with 1,024 descriptors makes 2,000 clients, uses each once and closes none."""
    limits, clients, task_ids = resource.getrlimit(resource.RLIMIT_NOFILE), [], []
    with _Site() as site:
        site.agent()
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        try:
            for task in _tasks(2000, "work"):
                clients.append(Client(site.router_url))
                task_ids.append(clients[-1].submit_task(task, wait=0).task_id)
            remark = f"{len(os.listdir('/dev/fd'))} descriptors were open"
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        return site.tally(task_ids) | {"remark": remark}


def half_written_settings():
    """For 20 s, server.yaml ends before its targets, while 300 tasks have calls to make."""
    with _outside(1) as system:
        call = {"target": "outside", "params": "{number: input.number}"}
        flow = {"id": "plan", "steps": [{"id": "only", "call": call}]}
        with _Site({"targets": [system.target | {"max_connections": 20}], "flows": [flow]}) as site:
            site.agent()
            task_ids = site.submit(200, "call")
            runs = (Task(flow="plan", payload={"number": number}) for number in range(200, 300))
            task_ids += [site.client.submit_task(each, wait=0).task_id for each in runs]
            path = site.router.config_path
            whole = yaml.safe_load(path.read_text())
            path.write_text(yaml.safe_dump({key: whole[key] for key in ("data_dir", "router")}))
            time.sleep(20)
            path.write_text(yaml.safe_dump(whole))
            return site.tally(task_ids, Counter(system.seen))


DAYS = [
    router_stopped_during_slow_calls,
    router_away_during_first_calls,
    database_failover,
    database_away_at_start,
    caller_gives_up,
    forked_workers,
    agent_with_a_process_pool_killed,
    odd_webhook,
    unclosed_clients,
    half_written_settings,
]


class _Site(Deployment):
    """A deployment, with a client and the agent at the end of this module."""

    def __enter__(self):
        super().__enter__()
        self.starts, self.client = Ledger(self.dir / "starts"), Client(self.router_urls)
        self._submitted = 0
        return self

    def agent(self, *how, instances=1):
        process = self.python("-m", "benchmarks.bad_days.services", self.starts.path, *how)
        wait_until(lambda: len(self.instances()) >= instances, timeout=60)
        return process

    def submit(self, count, skill_id, **payload):
        tasks = _tasks(count, skill_id, first=self._submitted, **payload)
        self._submitted += count
        return [self.client.submit_task(each, wait=0).task_id for each in tasks]

    def tally(self, task_ids, effects=None):
        """`effects` counts what was done for each task. By default, that is its handler's start."""
        deadline, succeeded = time.monotonic() + _PATIENCE_SEC, 0
        for task_id in task_ids:
            with contextlib.suppress(AgentReachError):
                left_sec = max(deadline - time.monotonic(), 0)
                succeeded += self.client.wait(task_id, left_sec).state == "succeeded"
        return _result(
            len(task_ids), succeeded, self.starts.counts() if effects is None else effects
        )


def _tasks(count, skill_id, first=0, **payload):
    numbers = range(first, first + count)
    return [Task(skill_id=skill_id, payload={"number": each, **payload}) for each in numbers]


def _result(accepted, succeeded, effects):
    doubled = sum(count > 1 for count in effects.values())
    return {
        "accepted": accepted,
        "succeeded": succeeded,
        "lost": accepted - succeeded,
        "doubled": doubled,
    }


@contextlib.contextmanager
def _outside(delay_sec=0):
    """A target or a webhook's receiver. `seen` has each request's number, or its task's id."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append(
                body["data"]["task_id"] if "data" in body else body["params"]["number"]
            )
            time.sleep(delay_sec)
            with contextlib.suppress(OSError):
                self.send_response(204)
                self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(1024)
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.target = {"id": "outside", "base_url": server.url}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def _frozen(pid):
    """A process and its children take connections, and answer nothing."""
    os.kill(pid, signal.SIGSTOP)
    pids = list(family(pid))

    def send(number):
        for each in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(each, number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGQUIT)  # or it would wait for its standby before it stopped
        send(signal.SIGCONT)


def _serve(ledger_path, how=None):
    agent, starts = AgentRuntime("worker"), Ledger(ledger_path)
    pool = ProcessPoolExecutor(2, get_context("fork"))

    @agent.skill
    async def work(number: int, for_sec: float = 0):
        starts.add(number)
        if how == "pool":
            await asyncio.wrap_future(pool.submit(time.sleep, _PATIENCE_SEC))
        await asyncio.sleep(for_sec)

    @agent.skill
    async def call(number: int, hop: Hop, after_sec: float = 0):
        starts.add(number)
        await asyncio.sleep(after_sec)
        await hop.areach("outside", params={"number": number})

    parent_is_alive, kept_open = os.pipe()
    for _ in range(2 if how == "forked" else 0):
        if os.fork() == 0:
            os.close(kept_open)
            agent.start()
            os.read(parent_is_alive, 1)
            os._exit(0)
    agent.run()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
