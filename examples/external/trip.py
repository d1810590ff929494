"""One task goes from an SDK agent to an A2A agent and on to an MCP tool, on one timeline.

It needs the a2a and mcp extras. Run it with `python examples/external/trip.py`.
"""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

from agent_reach import Handoff, Router, Task
from agent_reach.testing import Cluster

HERE = Path(__file__).parent


def understand(text: str) -> Handoff[dict]:
    nights, city = re.search(r"(\d+) nights in (\w+)", text).groups()
    return Handoff({"city": city, "nights": int(nights)}, tags=["travel"])


async def wait_for_skills(cluster, *skill_ids):
    """A router waits only a few seconds for a server that is slow to start."""
    async with asyncio.timeout(60), Router(cluster.router_url) as router:
        for skill_id in skill_ids:
            while not await router.filter_by_tags([skill_id]):  # noqa: ASYNC110
                await asyncio.sleep(0.1)


def travel(planner_url):
    hand_off = {
        "skill_id": "book",
        "payload": "{hotel: output.data[0].hotel, nights: payload.nights}",
    }
    external_agents = [
        {"agent_id": "planner", "a2a": planner_url, "next": hand_off},
        {"agent_id": "bookings", "mcp_command": [sys.executable, str(HERE / "bookings.py")]},
    ]
    with Cluster({"external_agents": external_agents}) as cluster:
        cluster.agent("front-desk").skill(understand)
        client = cluster.client()
        asyncio.run(wait_for_skills(cluster, "plan", "book"))

        wish = {"text": "I need 3 nights in Oslo"}
        result = client.submit_task(Task(tags=["understand"], payload=wish))

        for event in client.events(result.task_id):
            if event.type == "attempt_started":
                print(f"hop {event.hop}: {event.data['agent_id']} runs {event.data['skill_id']}")
            elif event.type == "progress":
                print(f"hop {event.hop}: {event.data['message']}")
        print(f"The task {result.state}:", result.output)


def main():
    args = [sys.executable, HERE / "planner.py", "0"]
    with subprocess.Popen(args, stdout=subprocess.PIPE, text=True) as planner:
        try:
            travel(planner.stdout.readline().strip())
        finally:
            planner.terminate()


if __name__ == "__main__":
    main()
