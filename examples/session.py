"""A chat of three turns. The agent stores nothing: it reads the order from the session's history.

In the second turn it needs to know more, and asks. Run it with `python examples/session.py`.
"""

from typing import Literal

from agent_reach import Hop, Task
from agent_reach.testing import Cluster

PRICES = {"croissant": 2, "small coffee": 3, "large coffee": 4}


def chat(text: str, hop: Hop) -> dict:
    """Take an order. A model would be given the same history as its messages."""
    order = [item for turn in hop.history if turn["output"] for item in turn["output"]["added"]]
    if "coffee" in text:
        item = hop.ask("Small or large?", returns=Literal["small", "large"]) + " coffee"
    elif "croissant" in text:
        item = "croissant"
    else:
        total = sum(PRICES[item] for item in order)
        reply = f"That is {total} for your {' and '.join(order) or 'seat'}, {hop.on_behalf_of}."
        return {"reply": reply, "added": []}
    return {"reply": f"One {item}.", "added": [item]}


with Cluster() as cluster:
    cluster.agent("barista").skill(chat)
    client = cluster.client()

    for text in ("A croissant, please.", "And a coffee.", "What do I owe?"):
        print("kim:    ", text)
        task = Task(tags=["chat"], payload={"text": text}, session_id="table-4", on_behalf_of="kim")
        turn = client.submit_task(task)
        if turn.state == "awaiting_input":
            print("barista:", turn.hold.pending["question"])
            print("kim:     large")
            client.answer(turn.task_id, turn.hold.hold_id, "large")
            turn = client.wait(turn.task_id)
        print("barista:", turn.output["reply"])
