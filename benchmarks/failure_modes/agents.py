"""Failure modes for agents: their providers, their processes and the networks that lead to them."""

import contextlib
import threading
import time

from yarl import URL

from benchmarks.failure_modes.site import Site, Tally, shop, wire_to
from benchmarks.ports import free_port
from benchmarks.processes import wait_until


def provider_down_for_10_sec():
    """Three replicas have 1,000 tasks queued, and their handlers raise for 10 s."""
    return _provider_down(10)


def provider_down_for_60_sec():
    """The same for 60 s."""
    return _provider_down(60)


def provider_down_and_router_killed():
    """The same for 40 s, and halfway a new router takes over that has never seen a success."""
    return _provider_down(40, kills_router=True)


def provider_says_retry_after():
    """The same for 30 s, with handlers that raise RetryLater."""
    return _provider_down(30, trouble="defers")


def provider_down_during_long_hops():
    """Hops take 1 to 20 s, so many from before a 20 s outage succeed well into it."""
    with shop() as (site, done):
        for _ in range(3):
            site.agent(max_concurrency=16)
        site.ends(site.submit(1, "order"))
        task_ids = [site.submit(1, "order", for_sec=1 + each % 20)[0] for each in range(200)]
        site.provider_down.touch()
        time.sleep(20)
        site.provider_down.unlink()
        return site.tally(task_ids, done)


def bad_payloads():
    """200 tasks whose payloads always raise are queued before 200 good ones."""
    with shop() as (site, done):
        site.agent(max_concurrency=4)
        site.ends(site.submit(5, "order"))
        began, bad = time.monotonic(), site.submit(200, "order", trouble="raises")
        tally = site.tally(site.submit(200, "order", for_sec=0.1), done)
        took_sec = time.monotonic() - began
        states = sorted({each.state for each in site.ends(bad)})
        return tally.saying(f"the good ones took {took_sec:.0f} s; the bad: {', '.join(states)}")


def only_replica_killed():
    """With 1,000 tasks queued, the only replica is killed, and is back in 10 s."""
    return _replica_away(lambda agent: agent.kill(), 10)


def only_replica_redeployed():
    """With 1,000 tasks queued, the only replica gets SIGTERM, and its successor takes 20 s."""
    return _replica_away(lambda agent: agent.terminate(), 20)


def everything_redeployed():
    """With 1,000 tasks queued, the agent, the router and the registry stop, and start in turn."""

    with shop() as (site, done):
        agent = site.agent(max_concurrency=8)
        task_ids = site.submit(1000, "order", for_sec=0.2)
        for process in (agent, site.router, site.registry):
            process.terminate()
        for process in (site.registry, site.router, agent):
            time.sleep(7)
            process.start()
        return site.tally(task_ids, done)


def replica_away_during_approval():
    """The only replica is away for 6 s while 20 of its calls await approval."""
    with shop(approval_required=True) as (site, done):
        agent, task_ids = site.agent(), site.submit(20, "order")
        wait_until(lambda: len(site.client.list_calls(state="awaiting_approval")) == 20)
        held = site.client.list_calls(state="awaiting_approval")
        agent.kill()
        time.sleep(6)
        site.agent()
        for call in held:
            site.client.approve_call(call.call_id, call.hold.hold_id)
        return site.tally(task_ids, done)


def link_dropped_silently():
    """A NAT forgets the router's connection to the only replica. New connections work."""
    port = free_port()
    with shop() as (site, done), wire_to(port) as (wire, _):
        site.agent(max_concurrency=8, port=port, endpoint=wire.url)
        task_ids = site.submit(200, "order", for_sec=0.5)
        wire.forget()
        began, before = time.monotonic(), site.starts.counts().total()
        wait_until(lambda: site.starts.counts().total() > before + 8, timeout=120)
        remark = f"hops flowed again after {time.monotonic() - began:.0f} s"
        return site.tally(task_ids, done).saying(remark)


def one_replica_blocked():
    """One of two replicas has a handler that blocks its event loop. 600 tasks come in 30 s."""
    with shop() as (site, done):
        site.agent()
        site.agent(quirk="blocks", skill={"avg_duration_sec": 0.1})
        return site.tally(_trickle(site, 600, 30, for_sec=0.1), done)


def one_replica_slow():
    """One of two replicas takes 10 s for what the other does in one. 300 tasks come in 30 s."""
    with shop() as (site, done):
        site.agent()
        site.agent(quirk="slow")
        tally = site.tally(_trickle(site, 300, 30, for_sec=1), done)
        return tally.saying(f"{site.starts.counts().total()} handlers were started")


def poison_payload():
    """One payload kills whichever of three supervised replicas gets it, beside 60 other tasks."""
    with shop() as (site, done), _supervised([site.agent() for _ in range(3)]):
        task_ids = site.submit(60, "order", for_sec=5)
        poison = site.submit(1, "order", trouble="kills")
        tally, [end] = site.tally(task_ids, done), site.ends(poison)
        return tally.saying(f"the poison task {end.state} after {len(end.attempts)} attempts")


def longer_than_average():
    """The skill declares `avg_duration_sec=5`, and 20 tasks take 30 s without a word."""
    with shop() as (site, done):
        site.agent(skill={"avg_duration_sec": 5})
        tally = site.tally(site.submit(20, "order", for_sec=30), done)
        return tally.saying(f"{site.starts.counts().total()} handlers were started")


def longer_than_the_default_deadline():
    """The skill declares `timeout_sec=600`, and 20 tasks take 320 s."""
    with shop() as (site, done):
        site.agent(skill={"timeout_sec": 600})
        return site.tally(site.submit(20, "order", for_sec=320), done)


def registry_cut_off():
    """Nobody can reach the registry for 100 s, with 1,000 tasks queued."""
    with shop(_BehindWire) as (site, done):
        site.agent(max_concurrency=8)
        task_ids = site.submit(1000, "order", for_sec=1)
        site.wire.cut()
        time.sleep(100)
        site.on_wire(site.wire.mend())
        return site.tally(task_ids, done)


def long_stream():
    """A handler streams 40 tokens a second for 10 minutes."""
    tokens = 40 * 600
    with Site() as site:
        site.agent()
        [task] = site.tasks(1, "write", tokens=tokens, per_sec=40)
        text = "".join(each.data for each in site.client.stream(task) if each.type == "text")
        is_whole = text.split() == [*map(str, range(tokens))]
        tally = Tally.of(1, int(is_whole), site.starts.counts())
        return tally.saying(f"{len(text.split())} tokens arrived")


SCENARIOS = [
    provider_down_for_10_sec,
    provider_down_for_60_sec,
    provider_down_and_router_killed,
    provider_says_retry_after,
    provider_down_during_long_hops,
    bad_payloads,
    only_replica_killed,
    only_replica_redeployed,
    everything_redeployed,
    replica_away_during_approval,
    link_dropped_silently,
    one_replica_blocked,
    one_replica_slow,
    poison_payload,
    longer_than_average,
    longer_than_the_default_deadline,
    registry_cut_off,
    long_stream,
]


def _provider_down(for_sec, kills_router=False, **payload):
    with shop() as (site, done):
        for _ in range(3):
            site.agent(max_concurrency=4)
        task_ids = site.submit(1000, "order", for_sec=0.2, **payload)
        site.provider_down.touch()
        before = site.starts.counts().total()
        time.sleep(for_sec / 2)
        if kills_router:
            site.router.kill()
            site.router.start()
        time.sleep(for_sec / 2)
        site.provider_down.unlink()
        remark = f"the provider was asked {site.starts.counts().total() - before} times meanwhile"
        return site.tally(task_ids, done).saying(remark)


def _replica_away(stop, for_sec):
    with shop() as (site, done):
        agent = site.agent(max_concurrency=8)
        task_ids = site.submit(1000, "order", for_sec=0.2)
        stop(agent)
        time.sleep(for_sec)
        site.agent(max_concurrency=8)
        return site.tally(task_ids, done)


def _trickle(site, count, over_sec, **payload):
    task_ids = []
    for _ in range(count):
        task_ids += site.submit(1, "order", **payload)
        time.sleep(over_sec / count)
    return task_ids


@contextlib.contextmanager
def _supervised(processes):
    """Starts again whichever has died, as a process manager does."""
    is_over = threading.Event()

    def watch():
        while not is_over.wait(1):
            for process in processes:
                if process.popen.poll() is not None:
                    process.start()

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


class _BehindWire(Site):
    """Its router and agents reach the registry through `wire`."""

    def _router(self, url):
        self._exits = contextlib.ExitStack()
        self.wire, self.on_wire = self._exits.enter_context(
            wire_to(URL(self.registry_urls[0]).port)
        )
        self.env["AGENT_REACH_REGISTRY"] = self.wire.url
        return self._service("router", url, "router", {"registry_urls": [self.wire.url]})

    def __exit__(self, *exc_info):
        with self._exits:
            super().__exit__(*exc_info)
