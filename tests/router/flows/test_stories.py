"""Random flows on two routers: failures, lost replies, holds, takeovers, cancels and retries."""

import asyncio
import os
from collections import defaultdict
from random import Random
from typing import NamedTuple

import pytest

from agent_reach import Unavailable
from agent_reach.testing import Cluster
from agent_reach_router.journal.script import Sql
from tests.router.gateway.stage import Calls, hang_up, status
from tests.router.tasks.stage import PlainAgents, done, failed, until

SEED, STORIES = int(os.environ.get("STORY_SEED", 1)), 16
FINAL = {"succeeded", "failed", "denied", "cancelled"}
ACTIONS = {"do": {"path": "/"}, "ask": {"path": "/", "approval_required": True}}


class Effect(NamedTuple):
    step: str
    item: int
    undoes: int | None  # the number of an earlier effect
    task_id: str | None


def random_work(random, content):
    if random.random() < 0.4:
        return {"tags": ["work"], "payload": content}
    action = "ask" if random.random() < 0.2 else "do"
    return {"call": {"target": "world", "action": action, "params": content}}


def random_flow(random, flow_id):
    steps = []
    for name in "abcde"[: random.randint(2, 5)]:
        step = {"id": name, "needs": [each["id"] for each in steps if random.random() < 0.5]}
        if random.random() < 0.3:
            step |= {"for_each": "`[0, 1, 2]`", "max_concurrency": random.randint(1, 3)}
        who = f"flow: '{flow_id}', step: '{name}', item: {'item' if 'for_each' in step else '`0`'}"
        if random.random() < 0.7:
            step["compensate"] = random_work(random, f"{{{who}, undoes: steps.{name}}}")
        step["approval_required"] = random.random() < 0.15
        steps.append(step | random_work(random, f"{{{who}}}"))
    return {"id": flow_id, "steps": steps}


class World:
    """Where work takes effect. It answers with the effect's number."""

    def __init__(self, random):
        self.random = random
        self.effects = defaultdict(list)

    def do(self, asked, task_id=None):
        effects = self.effects[asked["flow"]]
        effects.append(Effect(asked["step"], asked["item"], asked.get("undoes"), task_id))
        return len(effects) - 1

    def number_of(self, asked):
        effects, wanted = self.effects[asked["flow"]], (asked["step"], asked["item"])
        return max(number for number, effect in enumerate(effects) if effect[:2] == wanted)

    async def on_call(self, request):
        asked, luck = await request.json(), self.random.random()
        await asyncio.sleep(self.random.random() / 50)
        if luck < 0.1:
            return status(422)(request)
        number = self.do(asked)
        return hang_up(request) if luck < 0.2 else number

    async def on_hop(self, request):
        await asyncio.sleep(self.random.random() / 50)
        if self.random.random() < 0.1:
            return failed(False)
        return done(self.do(request["payload"], request["task_id"]))


@pytest.fixture
def bad_luck(faults):
    """The journal now and then fails a router's own work, and held runs lose their routers."""
    random = Random(SEED)

    def orphan_held_runs():
        held = "state IN ('awaiting_approval', 'needs_human')"
        yield Sql(
            f"UPDATE tasks SET owner = 'dead', revision = revision + 1 WHERE owner <> '' AND {held}"
        )

    async def strike(journal, access):
        coroutine, luck = asyncio.current_task().get_coro().__qualname__, random.random()
        if coroutine.endswith("Executor.poll") and luck < 0.02:
            raise Unavailable("journal_unavailable", "bad luck", retry_after_sec=0.01)
        if coroutine.endswith("Executor.poll") and luck < 0.04:
            await journal.database.write(orphan_held_runs(), [])

    faults.before.append(strike)


async def see_through(task_id, routers, world, random):
    """As a truthful operator who now and then says no, on whichever router."""
    handled = set()

    async def has_ended():
        api = random.choice(routers)
        run = await api.tasks.get(task_id)
        hold, luck = run["hold"], random.random()
        if run["state"] in FINAL:
            return run
        if luck < 0.03:
            action = "cancel" if luck < 0.015 else "pause"
            meddlings.append(asyncio.create_task(api.tasks.call("POST", f"/{task_id}/{action}")))
        if not hold or hold["hold_id"] in handled:
            return await asyncio.sleep(0.03)
        pending, body = hold["pending"], {"hold_id": hold["hold_id"]}
        action = "deny" if luck > 0.85 else "approve"
        if run["state"] == "paused":
            action, body = "resume", None
        elif run["state"] == "needs_human":
            asked, action = pending.get("params") or pending["payload"], "resolve"
            handled.add(hold["hold_id"])
            was_done = pending.get("effect") == "perhaps_applied"
            body["output"] = world.number_of(asked) if was_done else world.do(asked)
        elif "call_id" in pending and random.random() < 0.5:
            await api.act(pending, action, **body)
            return None
        meddlings.append(asyncio.create_task(api.tasks.call("POST", f"/{task_id}/{action}", body)))

    meddlings = []
    run = await until(has_ended)
    assert {code for code, _ in await asyncio.gather(*meddlings)} <= {200, 409}
    assert (run["error"] or {}).get("code") not in ("internal_error", "compensation_failed")
    return run


async def check(flow, run, effects, api):
    steps, standing, ever = {each["id"]: each for each in flow["steps"]}, {}, set()

    def earlier(name):
        return {each for need in steps[name]["needs"] for each in (need, *earlier(need))}

    for number, (name, item, undoes, task_id) in enumerate(effects):
        if task_id and (await api.tasks.get(task_id))["state"] == "cancelled":
            continue  # it was cut off, and a flow undoes only what has finished
        if undoes is not None:
            assert standing.pop((name, item)) == undoes
            assert not [each for each, _ in standing if name in earlier(each)], "last first"
        elif "compensate" in steps[name]:
            assert standing.setdefault((name, item), number) == number, "done twice"
        elif not any("compensate" in steps[each] for each in earlier(name)):
            assert (name, item) not in ever, "done twice"
            ever.add((name, item))
    whole = {
        (name, item)
        for name, step in steps.items()
        for item in range(3 if "for_each" in step else 1)
        if "compensate" in step
    }
    assert set(standing) == (whole if run["state"] == "succeeded" else set())


async def test_each_effect_stands_in_a_run_that_succeeded_or_is_undone_once(
    outside, exits, http, journal_url, tmp_path, bad_luck, caplog
):
    random = Random(SEED)
    world, flows = World(random), [random_flow(random, f"f{n}") for n in range(STORIES)]
    system = await outside(world.on_call)
    target = system.target("world", actions=ACTIONS, breaker={"failures": 1000})
    settings = {"data_dir": str(tmp_path), "flows": flows, "targets": [target]}
    own = {"journal": journal_url}
    first = await exits.enter_async_context(Cluster(settings | {"router": own}))
    own = own | {"registry_urls": [first.registry_url]}
    second = await exits.enter_async_context(Cluster(settings | {"router": own}))
    routers = [Calls(http, each.router_url) for each in (first, second)]
    agents = PlainAgents(http, first.registry_url)
    exits.push_async_callback(agents.close)
    await agents.add("work", world.on_hop, runtime={"max_concurrency": 100})

    async def tell(flow):
        task_id = await random.choice(routers).tasks.start(flow=flow["id"])
        for is_last in (False, True):
            run = await see_through(task_id, routers, world, random)
            try:
                await check(flow, run, world.effects[flow["id"]], routers[0])
            except AssertionError as error:
                events = await routers[0].tasks.events(task_id)
                story = flow, world.effects[flow["id"]], *((e["type"], e["data"]) for e in events)
                error.add_note("\n".join(map(str, story)))
                raise
            if is_last or run["state"] == "succeeded":
                return
            retry = await random.choice(routers).tasks.ok("POST", f"/{task_id}/retry", {}, wait=0)
            task_id = retry["task_id"]

    await asyncio.gather(*map(tell, flows))

    assert any(
        effect.undoes is not None for effects in world.effects.values() for effect in effects
    )
    assert "task_crashed" not in caplog.text
