"""Failure modes for the services, their database, their settings and the processes of the SDK."""

import contextlib
import os
import resource
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import yaml
from msgspec.structs import replace

from agent_reach import Client, Task, Unavailable
from benchmarks.failure_modes.site import TIMEOUT_SEC, Site, Tally, outside
from benchmarks.processes import family, wait_until
from benchmarks.servers import Postgres, Standby


def router_stopped_during_slow_calls():
    """One of two routers gets SIGTERM while 20 tasks wait for calls that take 25 s."""
    with outside(25) as system, Site({"targets": [system.target]}, routers=2) as site:
        site.agent()
        task_ids = site.submit(20, "order")
        wait_until(lambda: len(system.seen) == 20)
        began = time.monotonic()
        site.routers[0].terminate(TIMEOUT_SEC)
        remark = f"it stopped in {time.monotonic() - began:.0f} s"
        tally = site.tally(task_ids, system.seen)
        return tally.saying(f"{remark}; {len(site.client.list_calls(state='unknown'))} unknown")


def router_away_during_first_calls():
    """The only router is away for 12 s, just as a new agent makes its first 20 calls."""
    with outside() as system, Site({"targets": [system.target]}) as site:
        site.agent()
        task_ids = site.submit(20, "order", for_sec=2)
        wait_until(lambda: site.starts.counts().total() == 20)
        site.router.kill()
        time.sleep(14)
        site.router.start()
        tally = site.tally(task_ids, system.seen)
        return tally.saying(f"{site.starts.counts().total()} handlers were started")


def database_failover():
    """PostgreSQL's primary goes silent under 200 tasks, and its standby is promoted."""
    with Postgres() as primary, Standby(primary) as standby:
        primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.sql("SELECT pg_reload_conf()")
        hosts = f"127.0.0.1:{primary.port},127.0.0.1:{standby.port}"
        journal = f"postgresql://reach@{hosts}/postgres?target_session_attrs=read-write"
        with Site({"router": {"journal": journal}}, routers=2) as site:
            site.agent()
            task_ids = site.submit(200, "work", for_sec=2)
            with _frozen(primary.popen.pid):
                began = time.monotonic()
                standby.sql("SELECT pg_promote()")
                task_ids += site.submit(1, "work")
                remark = f"new work was accepted after {time.monotonic() - began:.0f} s"
                return site.tally(task_ids).saying(remark)


def database_away_at_start():
    """The router restarts with 100 tasks open, and its database comes back 15 s later."""
    with Postgres() as database, Site({"router": {"journal": database.new_journal()}}) as site:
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
    with Site() as site, ThreadPoolExecutor(20) as callers:
        site.agent()
        task_ids = callers.map(submit_twice, site.tasks(20, "work", for_sec=5))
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
    with Site() as site:
        site.agent(3, quirk="forked")
        tally = site.tally(site.submit(300, "work", for_sec=0.1))
        return tally.saying(f"{len(site.instances())} instances")


def agent_with_a_process_pool_killed():
    """An agent is killed with 10 hops in its process pool, which lives on. Another takes them."""
    with Site() as site:
        doomed = site.agent(quirk="pool")
        task_ids = site.submit(10, "work")
        wait_until(lambda: site.starts.counts().total() == 10)
        site.agent()
        orphans = family(doomed.popen.pid).keys() - {doomed.popen.pid}
        began = time.monotonic()
        doomed.kill()
        try:
            tally = site.tally(task_ids, site.starts.counts() - Counter(map(str, range(10))))
        finally:
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
        return tally.saying(f"failover took {time.monotonic() - began:.1f} s")


def odd_webhook():
    """One webhook's password is not Latin-1, and another's URL cannot be sent to at all."""
    with outside() as odd, outside() as plain:
        urls = odd.url.replace("//", "//kim:密码@"), odd.url.replace("//", "//a%3Ab:c@"), plain.url
        with Site({"webhooks": [{"url": url, "secret": "secret"} for url in urls]}) as site:
            site.agent()
            task_ids = site.submit(200, "work")
            with contextlib.suppress(TimeoutError):
                wait_until(lambda: len(odd.seen) >= 200 and len(plain.seen) >= 200)
    heard = set(odd.seen) & set(plain.seen)
    return Tally.of(len(task_ids), len(heard), Counter(plain.seen))


def unclosed_clients():
    """A program with 1,024 descriptors makes 2,000 clients, uses each once and closes none."""
    limits, clients, task_ids = resource.getrlimit(resource.RLIMIT_NOFILE), [], []
    with Site() as site:
        site.agent()
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        try:
            for task in site.tasks(2000, "work"):
                clients.append(Client(site.router_url))
                task_ids.append(clients[-1].submit_task(task, wait=0).task_id)
            remark = f"{len(os.listdir('/dev/fd'))} descriptors were open"
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        return site.tally(task_ids).saying(remark)


def half_written_settings():
    """For 20 s, server.yaml ends before its targets, while 300 tasks have calls to make."""
    with outside(1) as system:
        call = {"target": "outside", "action": "do", "params": "{number: input.number}"}
        flow = {"id": "plan", "steps": [{"id": "only", "call": call}]}
        with Site({"targets": [system.target | {"max_connections": 20}], "flows": [flow]}) as site:
            site.agent()
            task_ids = site.submit(200, "order")
            runs = (Task(flow="plan", payload={"number": number}) for number in range(200, 300))
            task_ids += [site.client.submit_task(each, wait=0).task_id for each in runs]
            path = site.router.config_path
            whole = yaml.safe_load(path.read_text())
            path.write_text(yaml.safe_dump({key: whole[key] for key in ("data_dir", "router")}))
            time.sleep(20)
            path.write_text(yaml.safe_dump(whole))
            return site.tally(task_ids, system.seen)


SCENARIOS = [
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
