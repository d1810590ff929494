"""Durable tasks on a journal with a long past, against an empty one."""

import argparse
import contextlib

from benchmarks.filling import fill
from benchmarks.processes import Deployment
from benchmarks.rounds import compare
from benchmarks.throughput import TASK, row, with_echo_agent


def tasks_at(site, baseline=None):
    return row(f"{with_echo_agent(site).router_url}/v1/tasks", TASK, b'"succeeded"', baseline)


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
        rows = {
            "empty": tasks_at(empty),
            f"{options.tasks:,} tasks stored": tasks_at(full, "empty"),
        }
        compare(rows, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
