"""An agent as a program: `front` over the link, or `back` over http.

front delegates to `look_up` and hands off to `finish`, which calls the target.
"""

import sys

from agent_reach import AgentRuntime, Handoff, Hop, Task

runtime = AgentRuntime(sys.argv[1], transport={"front": "link", "back": "http"}[sys.argv[1]])


def begin(hop: Hop) -> Handoff[dict]:
    found = hop.delegate(Task(tags=["look_up"]))
    return Handoff({"seen": [hop.traceparent, found.output]}, tags=["finish"])


def look_up(hop: Hop) -> str:
    return hop.traceparent


async def finish(seen: list[str], hop: Hop) -> list[str]:
    if hop.attempt == 1:
        raise RuntimeError("the first attempt always fails")
    await hop.areach("sink", params={"card": "4111"})
    return [*seen, hop.traceparent]


for handler in {"front": [begin], "back": [look_up, finish]}[sys.argv[1]]:
    runtime.skill(handler)
runtime.run()
