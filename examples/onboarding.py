"""A handler that researches a company, asks its caller, waits for a signature and then for a while.

The agent is replaced at each wait, as deployments would over a week. The research is done once.
Run it with `python examples/onboarding.py`.
"""

import time
from dataclasses import dataclass
from typing import Literal

from agent_reach import Hop, Task
from agent_reach.testing import Cluster

COOLING_OFF_SEC = 1  # an hour, in earnest


@dataclass
class Profile:
    company: str
    seats: int


@dataclass
class Contract:
    profile: Profile
    plan: str
    signed: dict[str, str]


def research(company: str) -> Profile:
    """A model with a search tool would do this: slowly, at a price, and never twice alike."""
    print(f"Researching {company}", flush=True)
    time.sleep(0.1)
    return Profile(company, seats=40)


async def onboard(company: str, hop: Hop) -> Contract:
    profile = await hop.astep("profile", research, company)
    plan = await hop.aask("Which plan?", returns=Literal["team", "enterprise"])
    signed = await hop.areceive("signed", timeout_sec=7 * 86400)
    await hop.asleep(COOLING_OFF_SEC)
    return Contract(profile, plan, signed)


def deploy(cluster, old=None):
    if old:
        old.stop()  # which suspends the handlers that wait
    agent = cluster.agent("sales")
    agent.skill(onboard)
    return agent


def main():
    with Cluster() as cluster:
        client, agent = cluster.client(), deploy(cluster)
        task_id = "onboard-acme"
        task = Task(task_id=task_id, tags=["onboard"], payload={"company": "Acme"})

        for event in client.stream(task):
            if event.type == "held":
                agent = deploy(cluster, agent)
                print(event.data["reason"], "team")
                client.answer(task_id, event.data["hold_id"], "team")
            elif event.type == "waiting":
                agent = deploy(cluster, agent)
                print("Meanwhile", event.data["detail"])
                if event.data["reason"] == "signal":
                    client.signal(task_id, "signed", {"by": "kim"}, signal_id="e1")

        done = client.get_task(task_id)
        print("Attempts:", ", ".join(each.status for each in done.attempts))
        print(f"The task {done.state}:", done.output)


if __name__ == "__main__":
    main()
