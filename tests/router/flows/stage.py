def step(step_id, *needs, **more):
    """Unless it says otherwise, it is done by the skill of its own name."""
    who = {} if more.keys() & {"call", "tags", "ask", "receive", "sleep"} else {"skill_id": step_id}
    return {"id": step_id, "needs": list(needs), **who, **more}


def call(action, params=None):
    return {"target": "tickets", "action": action, **({"params": params} if params else {})}


def ticket(step_id, *needs, action="create", **more):
    """A call that opens a ticket, and is undone by removing it."""
    undo = {"call": call("remove", f"{{id: steps.{step_id}.number}}")}
    return step(step_id, *needs, **{"call": call(action), "compensate": undo} | more)


def states(record):
    return {each["step_id"]: each["state"] for each in record["steps"]}


def requests(system):
    return [f"{each.method} {each.path}" for each in system.seen]
