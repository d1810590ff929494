"""Durable tasks on a journal with a long past, against an empty one."""

import argparse
import asyncio
import contextlib

from benchmarks.filling import fill
from benchmarks.load import rate
from benchmarks.processes import Deployment
from benchmarks.rounds import compare
from benchmarks.throughput import TASK, with_echo_agent


def row(site, baseline=None):
    url = f"{with_echo_agent(site).router_url}/v1/tasks"
    return lambda seconds: asyncio.run(rate(url, TASK, b'"succeeded"', seconds)), baseline


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=1.5)
    options = parser.parse_args()
    with contextlib.ExitStack() as exits:
        empty, full = (exits.enter_context(Deployment()) for _ in range(2))
        full.router.terminate()
        fill(full.dir / "router", options.tasks)
        full.router.start()
        rows = {"empty": row(empty), f"{options.tasks:,} tasks stored": row(full, "empty")}
        compare(rows, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
