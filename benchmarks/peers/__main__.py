"""Agent-Reach beside taskiq, Celery and DBOS: 64 Python callers, each awaiting its result.

So that no peer can report home, this runs only where there is no network but loopback; see
docs/performance.md. Each caller is a process, which measures once for each line that it reads.
"""

import argparse
import asyncio
import contextlib
import importlib
import os
import subprocess
import sys
from functools import partial

from benchmarks.callers import per_second, plain_caller, sdk_caller
from benchmarks.processes import Deployment, require_loopback_only
from benchmarks.rounds import closed_loop, compare
from benchmarks.servers import Postgres, Redis
from benchmarks.throughput import bare, with_echo_agent


class FlushedRedis(Redis):
    def command(self):
        return [*super().command(), "--appendonly", "yes", "--appendfsync", "always"]


async def call_on_demand(name):
    peer = importlib.import_module(f"benchmarks.peers.with_{name}")
    if peer.WORKER:
        worker = await asyncio.create_subprocess_exec(sys.executable, *peer.WORKER, stdout=2)
    try:
        async with peer.caller() as call:
            while line := await asyncio.to_thread(sys.stdin.readline):
                print(len(await closed_loop(call, float(line))) / float(line), flush=True)
    finally:
        if peer.WORKER:
            worker.terminate()
            await worker.wait()


def peer_row(exits, name, url, log):
    args = [sys.executable, "-m", "benchmarks.peers", "--call", name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    env = os.environ | {"PEER_URL": url}
    process = exits.enter_context(subprocess.Popen(args, env=env, text=True, **pipes))

    def measure(seconds):
        print(seconds, file=process.stdin, flush=True)
        return float(process.stdout.readline() or sys.exit(f"{name} ended; try --verbose"))

    return measure, "bare hop"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--verbose", action="store_true", help="show what the peers log")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    require_loopback_only("docs/performance.md")
    if options.call:
        return asyncio.run(call_on_demand(options.call))
    with contextlib.ExitStack() as exits:
        site, redis, flushed, postgres = map(
            exits.enter_context, (Deployment(), Redis(), FlushedRedis(), Postgres())
        )
        proxy_url = bare(with_echo_agent(site), "proxy", bare(site, "echo"))
        row = partial(peer_row, exits, log=None if options.verbose else subprocess.DEVNULL)
        rows = {
            "bare hop": (partial(per_second, plain_caller, proxy_url), None),
            "Agent-Reach": (partial(per_second, sdk_caller, site.router_url), "bare hop"),
            "taskiq, Redis in memory": row("taskiq", f"{redis.url}/0"),
            "taskiq, Redis flushed": row("taskiq", f"{flushed.url}/0"),
            "Celery, Redis in memory": row("celery", f"{redis.url}/1"),
            "Celery, Redis flushed": row("celery", f"{flushed.url}/1"),
            "DBOS": row("dbos", postgres.new_database()),
        }
        compare(rows, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
