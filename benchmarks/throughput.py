"""The product with default settings, beside a bare aiohttp echo and a bare proxy hop to that echo.

Every round measures every row once, so that a noisy moment hits a row and its baseline alike.
"""

import argparse
import asyncio
import statistics
import time

import aiohttp

from agent_reach import Client, Task
from agent_reach.protocol.names import new_id
from benchmarks.load import rate
from benchmarks.processes import Deployment, free_port, wait_until

TASK = {"tags": ["echo"], "payload": {"text": "hello"}}
SENT = b'"served_by":"echo","deduplicated":false'


def new_call():
    return {"params": TASK["payload"], "request_id": new_id()}


async def register_many(registry_url, count):
    """Instances that only stand in the catalog: `/v1/route` dials nobody."""
    schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    skills = [{"skill_id": "echo", "input_schema": schema, "output_schema": schema}]
    numbers = iter(range(count))

    async def register(session):
        for number in numbers:
            runtime = {"endpoint": f"http://127.0.0.1:1/{number}", "heartbeat_interval_sec": 28800}
            manifest = {"agent_id": f"agent-{number}", "skills": skills, "runtime": runtime}
            async with session.post(f"{registry_url}/v1/agents", json=manifest) as reply:
                reply.raise_for_status()

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(register(session) for _ in range(64)))


def bare(deployment, program, *args, env=None, port=None):
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    return deployment.python("-m", "benchmarks.echoes", program, port, *args, env=env, url=url).url


def measure(rows, rounds, seconds):
    rates = {name: [] for name in rows}
    for number in range(rounds + 1):
        for name, (url, body, expected, _) in rows.items():
            measured = asyncio.run(rate(url, body, expected, seconds if number else 1))
            if number:  # the first round warms up
                rates[name].append(measured)
    print("| Work | Per second | Ratio | Range | To |\n|---|--:|--:|--:|---|")
    for name, (*_, baseline) in rows.items():
        line = f"| {name} | {statistics.median(rates[name]):,.0f} |"
        if baseline is None:
            print(line, "| | |")
            continue
        ratios = [own / base for own, base in zip(rates[name], rates[baseline], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(line, f"{statistics.median(ratios):.2f} | {spread} | {baseline} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--instances", type=int, default=10_000)
    options = parser.parse_args()
    echo_port = free_port()
    settings = {"targets": [{"id": "echo", "base_url": f"http://127.0.0.1:{echo_port}/"}]}
    # Nothing heartbeats for the large fleet, so its registry alone has a long TTL.
    with Deployment(settings) as product, Deployment({"registry": {"ttl_sec": 86400}}) as large:
        echo_url = bare(product, "echo", port=echo_port)
        proxy_url = bare(product, "proxy", echo_url)
        quick_proxy_url = bare(product, "proxy", echo_url, env={"UVLOOP": "1"})
        product.python("-m", "benchmarks.echoes", "agent")
        client = Client(product.router_url, token="")
        wait_until(lambda: client.submit_task(Task(**TASK)).state == "succeeded")
        began = time.perf_counter()
        asyncio.run(register_many(large.registry_url, options.instances))
        print(
            f"Registered {options.instances:,} instances in {time.perf_counter() - began:.1f} s\n"
        )
        time.sleep(3)  # for the checkpoint and the router's snapshot to be written
        crowded = f"/v1/route, {options.instances:,} instances"
        rows = {
            "bare echo": (echo_url, TASK, b"hello", None),
            "/v1/route": (f"{product.router_url}/v1/route", TASK, b'"routed"', "bare echo"),
            crowded: (f"{large.router_url}/v1/route", TASK, b'"routed"', "/v1/route"),
            "bare hop": (proxy_url, TASK, b"hello", None),
            "durable tasks": (f"{product.router_url}/v1/tasks", TASK, b'"succeeded"', "bare hop"),
            "gateway calls": (f"{product.router_url}/reach/echo", new_call, SENT, "bare hop"),
            "bare hop on uvloop": (quick_proxy_url, TASK, b"hello", "bare hop"),
        }
        measure(rows, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
