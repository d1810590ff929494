"""Failure modes in which there is more work than the agents can do."""

import contextlib
import os
import time
from collections import Counter

from agent_reach import Client, Unavailable
from benchmarks.failure_modes.site import Site, Tally
from benchmarks.processes import wait_until

_MINUTES, _SLOTS, _HOP_SEC = 10, 4, 2


def lasting_overload():
    """Four times as many tasks as the agent can do come for 10 minutes.

    Most must time out. Lost is how far any minute's successes fall short of 80% of capacity.
    """
    per_minute = _SLOTS * 60 // _HOP_SEC
    with Site() as site:
        site.agent(max_concurrency=_SLOTS)
        began, task_ids = time.time(), []
        for number in range(4 * per_minute * _MINUTES):
            time.sleep(max(began + number * 15 / per_minute - time.time(), 0))
            task_ids += site.submit(1, "work", for_sec=_HOP_SEC)
        records = [site.client.get_task(each) for each in task_ids]
        ended = [each.finished_at.timestamp() for each in records if each.state == "succeeded"]
        by_minute = Counter(int(each - began) // 60 for each in ended)
        counts = [by_minute[minute] for minute in range(_MINUTES)]
        short = sum(max(per_minute * 4 // 5 - each, 0) for each in counts)
        cut_off = sum(each.state == "timed_out" and bool(each.attempts) for each in records)
        remark = f"the worst minute had {min(counts) / per_minute:.0%} of capacity"
        tally = Tally.of(len(task_ids), len(ended), site.starts.counts())._replace(lost=short)
        return tally.saying(f"{remark}; {cut_off} handlers were cut off")


def one_identity_floods():
    """One identity fills the queue with 10,000 tasks of 1 s. Another's 20 delegate once each."""
    names = "flood", "modest"
    settings = {"service_token": "s", "agents": [{"id": each, "token": each} for each in names]}
    settings["agents"].append({"id": "worker", "token": "worker"})
    with Site(settings, token="modest") as site, Client(site.router_urls, token="flood") as flood:
        site.agent(max_concurrency=4, token="worker")
        with contextlib.suppress(Unavailable):
            for task in site.tasks(12_000, "work", for_sec=1):
                flood.submit_task(task, wait=0)
        task_ids = site.submit(20, "parent")
        tally, [first] = site.tally(task_ids), site.ends(task_ids[:1])
        waited = first.attempts[0].started_at - first.created_at
        return tally.saying(f"the other's first task began after {waited.total_seconds():.1f} s")


def parents_outnumber_slots():
    """1,500 parents each delegate once, on an agent with `max_concurrency=2`."""
    with Site() as site:
        pid, peaks = site.agent(max_concurrency=2).popen.pid, Counter()

        def is_over():
            nonlocal peaks
            peaks |= {kind: len(os.listdir(f"/proc/{pid}/{kind}")) for kind in ("task", "fd")}
            return site.client.get_task(task_ids[-1]).finished_at

        task_ids = []
        for _ in range(30):
            task_ids += site.submit(50, "parent", after_sec=0.02)
            is_over()
        wait_until(is_over, timeout=360, every=0.2)
        remark = f"at most {peaks['task']} threads and {peaks['fd']} descriptors"
        return site.tally(task_ids).saying(remark)


SCENARIOS = [lasting_overload, one_identity_floods, parents_outnumber_slots]
