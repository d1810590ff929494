"""A chat whose replies appear word by word. It explains Python's built-in functions.

Run it with `python examples/streaming_chat.py`, or add your own questions as arguments.
"""

import asyncio
import builtins
import inspect
import re
import sys

from agent_reach import Hop, Task
from agent_reach.testing import Cluster

QUESTIONS = sys.argv[1:] or ["What does len() do?", "And sorted()?", "Say that again?"]


async def chat(messages: list[str], hop: Hop) -> str:
    """Explain the function that was named last. A model's tokens would be streamed the same way."""
    names = [name for name in re.findall(r"(\w+)\(\)", " ".join(messages)) if name in dir(builtins)]
    if names:
        summary = inspect.getdoc(getattr(builtins, names[-1])) or "It has no description."
        reply = f"{names[-1]}(): {summary.splitlines()[0]}"
    else:
        reply = "Name a built-in function, such as abs()."
    for word in re.findall(r"\S+\s*", reply):
        hop.stream(word)
        await asyncio.sleep(0.03)
    return reply


with Cluster() as cluster:
    cluster.agent("tutor").skill(chat)
    client, messages = cluster.client(), []

    for question in QUESTIONS:
        messages.append(question)
        print(f"you:   {question}\ntutor: ", end="", flush=True)
        for event in client.stream(Task(tags=["chat"], payload={"messages": messages})):
            if event.type == "text":
                print(event.data, end="", flush=True)
        print()
