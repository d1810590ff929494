"""A policy of your own, which keeps to the task's budget. Run `python examples/policy.py`."""

from agent_reach import Candidate, Task
from agent_reach.testing import Cluster


def best_within_budget(task: Task, candidates: list[Candidate]) -> list[Candidate]:
    budget = task.context["constraints"]["budget"]
    affordable = [each for each in candidates if each.skill["cost"] <= budget]
    return sorted(affordable, key=lambda each: -each.skill["cost"])


if __name__ == "__main__":
    with Cluster({"router": {"policies": {"budget": "policy:best_within_budget"}}}) as cluster:
        for name, cost in ("small", 1), ("medium", 5), ("large", 20):
            cluster.agent(name).skill("write", cost=cost)(lambda: "done")
        task = Task(tags=["write"], policy="budget", context={"constraints": {"budget": 10}})
        print("A budget of 10 buys:", cluster.client().submit_task(task).attempts[0].agent_id)
