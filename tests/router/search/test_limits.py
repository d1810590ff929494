"""What a search or a bulk job leaves alone."""

import asyncio

import pytest

from agent_reach import Hop, Task
from agent_reach_router.api import listings
from tests.router.erasure import conftest
from tests.router.erasure.conftest import provider, site  # noqa: F401 (fixtures)
from tests.router.flows.stage import step
from tests.router.gateway.stage import Calls
from tests.router.tasks.stage import identities

pytestmark = pytest.mark.journals("sqlite", "postgres")


async def test_a_search_pauses_among_near_misses_and_finds_all_in_both_directions(
    api, agents, monkeypatch
):
    monkeypatch.setattr(listings, "MAX_MISSES", 3)
    monkeypatch.setattr(listings, "MAX_GROUPED", 5)
    await agents.add("echo")
    for number in range(12):
        text = "ORD-42" if number in (0, 7, 11) else "ORD-7 for 42"
        await api.run("echo", task_id=f"t{number}", payload=text)

    async def walk(way, **cursor):
        page = await api.ok("GET", "", q="ORD-42", **cursor)
        ids = [each["task_id"] for each in page["items"]]
        rest, last = await walk(way, cursor=page[way]) if page.get(way) else ([], page)
        return [ids, *rest], last

    pages, last = await walk("next")
    assert pages == [["t11"], ["t7"], [], ["t0"]]
    pages, _ = await walk("previous", cursor=last["previous"])
    assert [each for page in pages for each in page] == ["t7", "t11"]
    for query in ({"state": "succeeded"}, {"state": "succeeded", "q": "ORD-42"}):
        causes = await Calls(api.session, api.url).send("GET", "/v1/causes/tasks", **query)
        assert (causes["total"], causes["is_complete"]) == (0, False)


async def test_a_bulk_cancel_lets_a_flow_finish_its_undoing(site):  # noqa: F811
    began, may_end = asyncio.Event(), asyncio.Event()

    async def book(hop: Hop):
        return {}

    async def unbook(hop: Hop):
        began.set()
        await may_end.wait()

    ask = step("wait", "book", ask={"question": "'Go?'"})
    steps = [step("book", compensate={"skill_id": "unbook"}), ask]
    it = await site(flows=[{"id": "plan", "steps": steps}])
    await it.serve(book, unbook)
    await it.alice.submit_task(Task(task_id="t", flow="plan", labels={"batch": "7"}))
    cancelling = asyncio.create_task(it.alice.cancel("t"))
    await began.wait()

    job = await it.alice.bulk_tasks("cancel", {"label": "batch:7"})
    assert (await it.alice.get_bulk(job.job_id, wait=10)).skipped == {"undoing": 1}
    may_end.set()
    await cancelling
    assert (await it.alice.wait("t")).steps[0].state == "compensated"


async def test_a_demoted_operator_no_longer_lists_its_old_jobs(site, monkeypatch):  # noqa: F811
    before = await site()
    await before.admin.bulk_tasks("retry", {"q": "anything"})
    people = identities(admin={"roles": ["caller"]})
    monkeypatch.setattr(conftest, "PEOPLE", people)
    after = await site()
    own = await after.admin.bulk_tasks("retry", {"q": "else"})

    async def listed(it):
        calls = Calls(it.http.session, it.cluster.router_url, "admin")
        return [each["job_id"] for each in (await calls.send("GET", "/v1/bulk"))["items"]]

    assert await listed(after) == [own.job_id]
    assert len(await listed(before)) == 2
