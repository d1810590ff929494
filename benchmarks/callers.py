"""What a Python caller sees: the SDK against a plain aiohttp caller of the bare hop."""

import argparse
import asyncio
import contextlib
import statistics
import subprocess
import sys
from functools import partial

import aiohttp

from agent_reach import AsyncClient, Task
from benchmarks.processes import Deployment
from benchmarks.rounds import closed_loop, compare
from benchmarks.throughput import TASK, bare, with_echo_agent


@contextlib.asynccontextmanager
async def plain_caller(url):
    async def call():
        async with session.post(url, json=TASK) as reply:
            assert await reply.json() == TASK

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield call


@contextlib.asynccontextmanager
async def sdk_caller(url):
    async def call():
        assert (await client.submit_task(Task(**TASK))).output == TASK["payload"]

    async with AsyncClient(url, token="") as client:
        yield call


def durations(caller, url, seconds, callers):
    async def run():
        async with caller(url) as call:
            return await closed_loop(call, seconds, callers)

    return asyncio.run(run())


def per_second(caller, url, seconds):
    return len(durations(caller, url, seconds, 64)) / seconds


def median_ms(caller, url, seconds):
    return 1000 * statistics.median(durations(caller, url, seconds, 1))


def import_ms(module, seconds):
    code = f"from time import perf_counter as t; a = t(); import {module}; print(t() - a)"
    # -E, so that bytecode is kept whatever the environment says, as it is after `pip install`.
    return 1000 * float(subprocess.check_output([sys.executable, "-E", "-c", code]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=1.5)
    options = parser.parse_args()
    with Deployment() as site:
        with_echo_agent(site)
        proxy_url = bare(site, "proxy", bare(site, "echo"))
        for measure, unit, digits in (per_second, "Per second", 0), (median_ms, "Median ms", 2):
            rows = {
                "bare hop": (partial(measure, plain_caller, proxy_url), None),
                "AsyncClient": (partial(measure, sdk_caller, site.router_url), "bare hop"),
            }
            compare(rows, options.rounds, options.seconds, unit, digits)
    rows = {
        "import aiohttp": (partial(import_ms, "aiohttp"), None),
        "import agent_reach": (partial(import_ms, "agent_reach"), "import aiohttp"),
    }
    compare(rows, options.rounds, 0, "ms")


if __name__ == "__main__":
    main()
