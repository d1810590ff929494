"""What a large fleet costs the registry, with a router following it. Linux only.

Each instance does as the SDK does: it beats every 5 seconds ±30% over a connection of its own, and
reports now and then. So the hard limit on open files must be well above the number of instances.
"""

import argparse
import asyncio
import json
import random
import resource
import time

import aiohttp
import uvloop
from yarl import URL

from benchmarks.processes import Deployment, cpu_sec

INTERVAL_SEC = 5
BEATS_PER_REPORT = 6
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


async def register(session, url, number):
    skills = [
        {"skill_id": f"skill-{number % 100}", "input_schema": SCHEMA, "output_schema": SCHEMA}
    ]
    runtime = {"endpoint": f"http://127.0.0.1:1/{number}", "heartbeat_interval_sec": INTERVAL_SEC}
    manifest = {"agent_id": f"agent-{number}", "skills": skills, "runtime": runtime}
    async with session.post(f"{url}/v1/agents", json=manifest, raise_for_status=True) as reply:
        return await reply.json()


async def keep_beating(url, instance, beats):
    """On a bare socket, so that the load leaves a core to the registry."""
    reader, writer = await asyncio.open_connection(url.host, url.port)

    async def post(kind, value):
        body = json.dumps(value)
        head = f"POST /v1/instances/{instance['instance_id']}/{kind} HTTP/1.1\r\nHost: {url.host}"
        writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 204")

    await asyncio.sleep(random.uniform(0, INTERVAL_SEC))
    while True:
        beat = {"timestamp": time.time(), "load_level": random.choice([0, 0, 0.125, 0.25])}
        await post("heartbeat", {"agent_id": instance["agent_id"], **beat})
        beats.append(1)
        if random.randrange(BEATS_PER_REPORT) == 0:
            await post("report", {"running_hops": 1})
        await asyncio.sleep(INTERVAL_SEC * random.uniform(0.7, 1.3))


async def measure(site, instances, seconds):
    numbers, beats, jobs = iter(range(instances)), [], []

    async def enrol(session):
        for number in numbers:
            instance = await register(session, site.registry_url, number)
            jobs.append(asyncio.create_task(keep_beating(URL(site.registry_url), instance, beats)))

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(enrol(session) for _ in range(64)))
    await asyncio.sleep(2 * INTERVAL_SEC)
    services = {"registry": site.registry, "router": site.router}
    before = {name: cpu_sec(each.popen.pid) for name, each in services.items()}
    beats.clear()
    ended, _ = await asyncio.wait(jobs, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for job in ended:
        job.result()
    print(f"{instances:,} instances, {len(beats) / seconds:,.0f} heartbeats a second")
    for name, process in services.items():
        share = (cpu_sec(process.popen.pid) - before[name]) / seconds
        print(f"{name}: {share:.0%} of a core, {process.memory_mib('VmHWM'):.0f} MiB at its peak")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=40)
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with Deployment() as site:
        uvloop.run(measure(site, options.instances, options.seconds))


if __name__ == "__main__":
    main()
