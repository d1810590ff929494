"""Agents and a caller that use only what the first release has. Prints where its SDK is."""

import agent_reach
from agent_reach import AgentRuntime, CallError, Client, Handoff, Hop, Reject, Task

front, back = AgentRuntime("front"), AgentRuntime("back", transport="http")


@front.skill
def greet(name: str) -> Handoff[dict]:
    return Handoff({"text": f"hello {name}"}, tags=["shout"], key_facts=[name])


@back.skill
def shout(text: str, hop: Hop) -> str:
    hop.stream(text)
    return text.upper()


@front.skill
def supervise(hop: Hop) -> str:
    return hop.delegate(Task(tags=["shout"], payload={"text": "part"})).output


@back.skill
def pay(hop: Hop) -> dict:
    return hop.reach("tickets", "pay", {"cents": 5}, request_id="pay-1").data


@front.skill
def stumble(hop: Hop) -> int:
    return 1 // (hop.attempt - 1)


@front.skill
def refuse():
    raise Reject("not mine")


with front, back, Client() as client:
    chain = client.submit_task(Task(tags=["greet"], payload={"name": "Zoë"}))
    assert (chain.output, len(chain.attempts)) == ("HELLO ZOË", 2), chain

    assert client.submit_task(Task(tags=["supervise"])).output == "PART"

    held = client.submit_task(Task(tags=["pay"]))
    assert held.state == "awaiting_approval", held
    client.approve(held.task_id, held.hold.hold_id)
    assert client.wait(held.task_id, 30).output == {"number": 1}

    events = list(client.stream(Task(tags=["shout"], payload={"text": "live"})))
    assert [each.data for each in events if each.type == "text"] == ["live"], events
    assert events[-1].type == "finished"

    assert client.submit_task(Task(tags=["stumble"])).output == 1
    assert client.submit_task(Task(tags=["refuse"])).state == "needs_human"
    assert client.retry(client.submit_task(Task(tags=["nobody"])).task_id).state == "unrouted"
    call = client.reach("tickets", "pay")
    assert client.deny_call(call.call_id, call.hold.hold_id).state == "denied"
    try:
        client.reach("nowhere")
    except CallError as error:
        assert error.code == "unknown_target"
    assert (len(client.list_tasks()), len(client.list_calls())) == (9, 3)

print(agent_reach.__file__)
