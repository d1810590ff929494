"""Four agents in a chain that runs every night at two. Here it is fired by hand.

Run it with `python examples/nightly.py`.
"""

import yaml

from agent_reach import Hop
from agent_reach.testing import Cluster

SETTINGS = """
flows:
  - id: sales-report
    steps:
      - {id: shops, skill_id: list_shops}
      - {id: takings, needs: [shops], for_each: steps.shops, skill_id: count_takings}
      - {id: report, needs: [takings], skill_id: write_report}
      - {id: send, needs: [report], skill_id: send}
schedules:
  - {id: nightly, cron: "0 2 * * *", timezone: Asia/Shanghai, task: {flow: sales-report}}
"""

SALES = {"north": [400, 360], "east": [240], "west": []}


def list_shops() -> list[dict]:
    return [{"shop": name} for name in SALES]


def count_takings(shop: str) -> dict:
    return {"shop": shop, "total": sum(SALES[shop])}


def write_report(payload: list[dict]) -> dict:
    return {"text": ", ".join(f"{each['shop']} {each['total']}" for each in payload)}


def send(text: str, hop: Hop) -> str:
    return f"Takings: {text}\nAs of {hop.context['scheduled_at']}"


def main():
    with Cluster(yaml.safe_load(SETTINGS)) as cluster:
        for skill in list_shops, count_takings, write_report, send:
            cluster.agent(skill.__name__).skill(skill)
        client = cluster.client()

        [nightly] = client.list_schedules()
        print(f"It is next due at {nightly.next_at:%H:%M} UTC")
        run = client.wait(client.run_schedule("nightly").task_id)
        print(f"The run {run.state}:", " -> ".join(step.step_id for step in run.steps))
        print(run.output)


if __name__ == "__main__":
    main()
