"""Nothing of a tree is removed while any of it, or a retry, is open."""

from agent_reach import Hop, Task
from tests.router.tasks.stage import until

AT_ONCE = {"retention_days": {"tasks": 0.01 / 86400, "calls": 0.01 / 86400}}


async def test_a_tree_is_kept_whole_until_its_last_task_ends(gateway, outside):
    system = await outside()
    calls = await gateway(system.target(), router=AT_ONCE)
    api, skill = calls.tasks, calls.cluster.agent().skill

    @skill
    async def leaf(hop: Hop):
        await hop.areach("tickets", "create")

    @skill
    async def middle(hop: Hop):
        await hop.adelegate(Task(skill_id="leaf"))

    @skill
    async def top(hop: Hop):
        await hop.adelegate(Task(skill_id="middle"))
        await hop.aask("Go on?")

    async def kept():
        return len(await api.ids()), len(await calls.log())

    async def comes_to(counts):
        return await kept() == counts

    held = await api.run("top")
    await api.start("leaf")  # a younger tree, whose removal shows that the sweeps have come by
    await until(lambda: comes_to((3, 1)))
    assert [each["root_task_id"] for each in await calls.log()] == [held["task_id"]]

    answer = {"hold_id": held["hold"]["hold_id"], "answer": "yes"}
    await api.call("POST", f"/{held['task_id']}/answer", answer)  # it may be gone before the reply
    await until(lambda: comes_to((0, 0)))
