"""Wipes are shared, and an erasure reaches no further than it was meant to."""

import asyncio
import time

import pytest

from agent_reach import Fail, Task
from agent_reach.protocol.errors import InvalidRequest
from agent_reach_router.erasure import wiper
from agent_reach_router.tasks.store import TaskStore
from tests.router.erasure.stage import LARGE, PHRASE
from tests.router.tasks.stage import until

both_journals = pytest.mark.journals("sqlite", "postgres")


@pytest.fixture
def wipes(tmp_path_factory, monkeypatch):
    """When each began and ended. The stand-in takes longer than a lease."""
    log = (folder := tmp_path_factory.mktemp("wipes")) / "log"
    note = f"print(time.time(), file=open({str(log)!r}, 'a'))"
    (folder / "slow.py").write_text(f"import time; {note}; time.sleep(1.6); {note}")
    monkeypatch.setattr(wiper.wipe, "__file__", str(folder / "slow.py"))
    log.touch()
    return lambda: [*map(float, log.read_text().split())]


async def test_routers_wipe_one_at_a_time_with_a_rest(site, wipes, monkeypatch):
    monkeypatch.setattr(wiper.Wiper, "_rest_sec", lambda _: 1)
    one, other = [await site(router={"lease_sec": 1}) for _ in range(2)]
    for task_id in "abc":
        await one.alice.submit_task(Task(task_id=task_id, tags=["nobody"]))
    await one.alice.erase("a", wait=0)
    await until(wipes)
    ends = await asyncio.gather(other.alice.erase("b"), one.alice.erase("c"))

    _, first_ended, second_began, _ = wipes()
    assert second_began - first_ended >= 1
    assert [each.state for each in ends] == ["erased", "erased"]


@both_journals
async def test_a_trees_id_stays_taken_for_as_long_as_a_retry_is_kept(site, monkeypatch):
    async def work(text: str):
        raise Fail("no")

    cutoff, remove = 0, TaskStore.remove_older_than
    monkeypatch.setattr(TaskStore, "remove_older_than", lambda store, _: remove(store, cutoff))
    it = await site(router={"retention_days": {"tasks": 1e-6}})
    await it.serve(work)
    payload = {"text": LARGE}
    await it.alice.submit_task(Task(task_id="daily", skill_id="work", payload=payload))
    await it.alice.submit_task(Task(task_id="other", tags=["nobody"]))
    between = time.time()
    await it.alice.wait((await it.alice.retry("daily")).task_id)

    cutoff = between
    await until(lambda: not it.count("tasks WHERE task_id = 'other'"))
    assert it.count("tasks WHERE task_id = 'daily'") == 1

    cutoff = time.time()
    await until(lambda: not it.count("tasks"))
    assert it.tables_with() == set()


@both_journals
async def test_the_tags_that_a_task_was_routed_again_with_are_erased(site):
    async def work():
        return 1

    it = await site()
    await it.serve(work, tags=[PHRASE])
    held = await it.alice.submit_task(Task(task_id="t", tags=["x"], on_unrouted="needs_human"))
    await it.admin.resolve("t", held.hold.hold_id, tags=[PHRASE])
    await it.alice.wait("t")
    await it.alice.erase("t")

    assert "events" not in it.tables_with()


@both_journals
async def test_an_identity_must_be_configured_or_on_record(site):
    it = await site()
    with pytest.raises(InvalidRequest, match="'alcie'"):
        await it.admin.erase(on_behalf_of="kim", identity_id="alcie")
    assert (await it.admin.erase(on_behalf_of="kim", identity_id="bob")).state == "erased"
