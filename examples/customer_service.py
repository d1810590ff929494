"""A front desk passes on what is not its job. A person steps in for large sums and odd cases.

Run it with `python examples/customer_service.py`. The script plays the operator too.
"""

import re

from agent_reach import Handoff, Reject, Task
from agent_reach.testing import Cluster

ANSWERS = {"open": "We are open from 9 to 5.", "deliver": "Delivery takes two days."}
ORDER_TOTALS = {"17": 25, "42": 480}
APPROVAL_ABOVE = 100


def answer(message: str) -> str:
    """Answer a common question."""
    for keyword, reply in ANSWERS.items():
        if keyword in message.lower():
            return reply
    raise Reject("not a common question", tags=["refunds"])


def assess_refund(message: str) -> Handoff[dict]:
    """Find the order, and decide whether its refund needs approval."""
    number = re.search(r"order (\d+)", message)
    if not number or number[1] not in ORDER_TOTALS:
        raise Reject("no known order is named")
    amount = ORDER_TOTALS[number[1]]
    refund = {"order": number[1], "amount": amount}
    return Handoff(refund, skill_id="pay", approval_required=amount > APPROVAL_ABOVE)


def pay(order: str, amount: int) -> str:
    """Pay a refund."""
    del ORDER_TOTALS[order]
    return f"We have refunded {amount} for order {order}."


with Cluster() as cluster:
    cluster.agent("front-desk", tags=["support"]).skill(answer)
    cluster.agent("refund-desk", tags=["refunds"]).skill(assess_refund)
    cluster.agent("cashier").skill(pay, at_most_once=True)
    client = cluster.client()

    for message in (
        "When are you open?",
        "Please refund order 17.",
        "Please refund order 42.",
        "Your van is parked on my roses.",
    ):
        print(f"Customer: {message}")
        task = client.submit_task(Task(tags=["support"], payload={"message": message}))
        if task.state == "awaiting_approval":
            print(f"  The operator approves {task.hold.pending['payload']}")
            client.approve(task.task_id, task.hold.hold_id, note="checked the order")
        elif task.state == "needs_human":
            print(f"  The operator answers, as it was {task.hold.reason}")
            client.resolve(task.task_id, task.hold.hold_id, output="Sorry! We will move it.")
        task = client.wait(task.task_id)
        print("  " + ", ".join(f"{each.agent_id}: {each.status}" for each in task.attempts))
        print(f"  Reply: {task.output}\n")
