"""How long each status page takes, with a large fleet and a full journal.

python -m benchmarks.pages --instances 10000 --tasks 1000000
"""

import argparse
import asyncio
import contextlib
import logging
import statistics
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import aiohttp
import yaml

from benchmarks.filling import fill
from benchmarks.office import Office
from benchmarks.ports import free_port
from benchmarks.processes import Process, wait_until

GOAL_MS = 200
_WAITING = 25  # of each kind: more than the inbox shows
_CALLERS = 32

FLEET = [
    "/",
    "/?q=skill+7",
    "/?q=nobody",
    "/?tag=team-3",
    "/?state=alive&cursor=agent-5",
    "/agents/agent-1",
    "/agents/crowd",
    "/try",
    "/try?skill_id=skill-1",
]
LISTS = [
    "/tasks",
    "/tasks?state=succeeded",
    "/tasks?state=failed",
    "/tasks?state=cancelled",
    "/tasks?agent_id=mailer",
    "/tasks?agent_id=nobody",
    "/tasks?tag=weekly-report&last=7d",
    "/tasks?tag=weekly-report&state=failed",
    "/tasks?agent_id=mailer&tag=weekly-report",
    # Filters that each match much, or that differ greatly in what they match, and nothing together.
    "/tasks?agent_id=help-desk&state=cancelled",
    "/tasks?agent_id=help-desk&state=failed",
    "/tasks?agent_id=help-desk&tag=absent",
    "/tasks?agent_id=nobody&tag=support",
    "/tasks?agent_id=mailer&tag=support",
    "/inbox",
    "/calls",
    "/calls?state=delivered",
    "/calls?state=failed",
    "/calls?target_id=mail&last=7d",
    "/calls?identity_id=nobody",
    "/calls?target_id=warehouse&state=unknown",
    "/calls?target_id=payments&identity_id=anonymous",
    "/schedules",
    "/tasks?schedule_id=leap-day",
    "/map",
]


def manifest(number, endpoint):
    """A tenth of the fleet is one agent, and the rest have two replicas each."""
    schema = {"type": "object", "properties": {f"field_{number % 50}": {"type": "string"}}}
    skills = [
        {
            "skill_id": f"skill-{(number // 2 + offset) % 500}",
            "description": "Does one part of the work, and hands the rest on",
            "input_schema": schema,
            "output_schema": {},
        }
        for offset in range(3)
    ]
    return {
        "agent_id": f"agent-{number // 2}" if number % 10 else "crowd",
        "tags": [f"team-{number // 2 % 20}"],
        "skills": skills,
        "runtime": {"endpoint": f"{endpoint}/{number}"},
    }


async def register(url, instances):
    numbers, endpoint = iter(range(instances)), f"http://127.0.0.1:{free_port()}"

    async def call(session):
        for number in numbers:
            async with session.post(f"{url}/v1/agents", json=manifest(number, endpoint)):
                pass

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(call(session) for _ in range(_CALLERS)))


def prepare(data_dir, tasks):
    """Returns the office's settings, and the pages of single tasks and calls."""
    fill(data_dir, tasks)
    with Office({"data_dir": data_dir}) as office:
        for _ in range(_WAITING):
            office.refund()
            office.complaint()
            office.held_call()
            letter = office.dead_letter()
        task_id, run_id = office.report("legal").task_id, office.close_week().task_id
    return office.settings, [
        f"/tasks/{run_id}",
        f"/tasks/{task_id}",
        f"/tasks?parent_task_id={task_id}",
        f"/calls?task_id={task_id}",
        f"/calls/{letter.call_id}",
    ]


@contextlib.contextmanager
def serving(data_dir, settings):
    """A process for each service. Yields the registry's URL."""
    listen = {name: f"127.0.0.1:{free_port()}" for name in ("registry", "router")}
    settings = settings | {name: {"listen": address} for name, address in listen.items()}
    settings["registry"]["ttl_sec"] = 3600  # this fleet sends no heartbeats
    path = data_dir / "server.yaml"
    path.write_text(yaml.safe_dump(settings))
    with contextlib.ExitStack() as exits:
        for name, address in listen.items():
            args = [sys.executable, "-m", "agent_reach.server", "--config", path, "--only", name]
            process = Process(args, data_dir / f"{name}.log", None, f"http://{address}")
            exits.callback(process.start(wait=False).kill)
            wait_until(process.is_ready, timeout=60)
        yield f"http://{listen['registry']}"


def milliseconds(url):
    began = time.perf_counter()
    with urllib.request.urlopen(url, timeout=60) as reply:
        reply.read()
    return (time.perf_counter() - began) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--instances", type=int, default=10_000)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # the office's failures are meant
    medians = []
    with tempfile.TemporaryDirectory() as data_dir:
        settings, own_pages = prepare(data_dir, options.tasks)
        with serving(Path(data_dir), settings) as url:
            asyncio.run(register(url, options.instances))
            print(f"{'ms':56}{'first':>8}{'median':>8}")
            for page in [*FLEET, *LISTS, *own_pages]:
                times = [milliseconds(url + page) for _ in range(options.rounds)]
                medians.append(statistics.median(times))
                print(f"{page:56}{times[0]:8.0f}{medians[-1]:8.0f}", flush=True)
    print(f"slowest median: {max(medians):.0f} ms, {max(medians) / GOAL_MS:.2f} of the goal")
    return max(medians) > GOAL_MS


if __name__ == "__main__":
    sys.exit(main())
