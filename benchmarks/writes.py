"""What large values cost: the bytes that the router writes, and its time. Linux only.

python -m benchmarks.writes
"""

import argparse
import os
import time
from pathlib import Path

from agent_reach import AgentRuntime, Client, Handoff, Task
from benchmarks.processes import Deployment, cpu_sec, wait_until

HOPS, HOP_BYTES, ITEM_BYTES = 30, 100_000, 20_000
STEP = {"id": "each", "skill_id": "item", "for_each": "input", "payload": "{number: item}"}


def serve():
    runtime = AgentRuntime("writer")

    @runtime.skill
    async def hop(number: int, text: str = ""):
        output = {"number": number + 1, "text": os.urandom(HOP_BYTES // 2).hex()}
        return output if number == HOPS else Handoff(skill_id="hop", output=output)

    @runtime.skill
    async def item(number: int) -> str:
        return os.urandom(ITEM_BYTES // 2).hex()

    runtime.run()


def written_mb(process):
    counts = Path(f"/proc/{process.popen.pid}/io").read_text()
    return int(counts.split("\nwrite_bytes:")[1].split()[0]) / 1e6


def measure(name, task):
    """Each on a new journal."""
    with Deployment({"flows": [{"id": "each", "steps": [STEP]}]}) as site:
        site.python("-m", "benchmarks.writes", "--serve")
        wait_until(site.instances, timeout=60)
        router = site.router
        with Client(site.router_url) as client:
            client.submit_task(Task(skill_id="item", payload={"number": 0}))
            mb, cpu, began = written_mb(router), cpu_sec(router.popen.pid), time.monotonic()
            record = client.submit_task(task)
        cells = record.state, f"{written_mb(router) - mb:.1f}"
        cells += f"{cpu_sec(router.popen.pid) - cpu:.2f}", f"{time.monotonic() - began:.2f}"
        print("|", " | ".join([name, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=2000)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    print("| Work | State | MB written | Router's CPU seconds | Seconds |\n|---|---|--:|--:|--:|")
    measure(f"{HOPS} hops of 100 kB", Task(skill_id="hop", payload={"number": 1}))
    for count in (options.items // 10, options.items):
        measure(f"for_each, {count:,} items of 20 kB", Task(flow="each", payload=[*range(count)]))


if __name__ == "__main__":
    main()
