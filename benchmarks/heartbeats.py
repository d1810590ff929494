"""What a large fleet costs the registry, with a router following it. Linux only.

Each instance does as the SDK does: it beats every 5 seconds ±30% over a connection of its own, and
reports now and then. So the hard limit on open files must be well above the number of instances.
"""

import argparse
import asyncio
import contextlib
import json
import random
import resource
import time

import aiohttp
import uvloop
from yarl import URL

from benchmarks.ports import free_port
from benchmarks.processes import Deployment, cpu_sec

INTERVAL_SEC = 5
BEATS_PER_REPORT = 6
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


async def register(session, url, number):
    skills = [
        {"skill_id": f"skill-{number % 100}", "input_schema": SCHEMA, "output_schema": SCHEMA}
    ]
    runtime = {"endpoint": f"{url}/{number}", "heartbeat_interval_sec": INTERVAL_SEC}
    manifest = {"agent_id": f"agent-{number}", "skills": skills, "runtime": runtime}
    async with session.post(f"{url}/v1/agents", json=manifest, raise_for_status=True) as reply:
        return await reply.json()


async def keep_beating(url, instance, beats):
    """On a bare socket, so that the load leaves a core to the registry."""
    await asyncio.sleep(random.uniform(0, INTERVAL_SEC))
    reader, writer = await asyncio.open_connection(url.host, url.port)

    async def post(kind, value):
        body = json.dumps(value)
        head = f"POST /v1/instances/{instance['instance_id']}/{kind} HTTP/1.1\r\nHost: {url.host}"
        writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 204")

    with contextlib.closing(writer):
        while True:
            beat = {"timestamp": time.time(), "load_level": random.choice([0, 0, 0.125, 0.25])}
            await post("heartbeat", {"agent_id": instance["agent_id"], **beat})
            beats.append(1)
            if random.randrange(BEATS_PER_REPORT) == 0:
                await post("report", {"running_hops": 1})
            await asyncio.sleep(INTERVAL_SEC * random.uniform(0.7, 1.3))


async def measure(url, instances, processes, seconds):
    beats = []
    jobs = [asyncio.create_task(keep_beating(URL(url), each, beats)) for each in instances]
    await asyncio.sleep(2 * INTERVAL_SEC)
    before = {name: cpu_sec(each.popen.pid) for name, each in processes.items()}
    beats.clear()
    ended, _ = await asyncio.wait(jobs, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    for job in ended:
        job.result()
    for name, process in processes.items():
        share = (cpu_sec(process.popen.pid) - before[name]) / seconds
        peak = process.memory_mib("VmHWM")
        print(f"| {name} | {len(beats) / seconds:,.0f} | {share:.0%} | {peak:.0f} |", flush=True)


async def enrol(url, count):
    numbers, instances = iter(range(count)), []

    async def some(session):
        for number in numbers:
            instances.append(await register(session, url, number))

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(some(session) for _ in range(64)))
    return instances


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=40)
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with Deployment() as site:
        instances = uvloop.run(enrol(site.registry_url, options.instances))
        print("| Process | Beats a second | Of a core | Peak MiB |\n|---|--:|--:|--:|")
        services = {"registry": site.registry, "router": site.router}
        uvloop.run(measure(site.registry_url, instances, services, options.seconds))
        site.registry.kill(), site.router.kill()
        port, env = free_port(), {"UVLOOP": "1"}
        url = f"http://127.0.0.1:{port}"
        sink = site.python("-m", "benchmarks.echoes", "sink", port, env=env, url=url)
        uvloop.run(measure(url, instances, {"bare aiohttp, on uvloop": sink}, options.seconds))


if __name__ == "__main__":
    main()
