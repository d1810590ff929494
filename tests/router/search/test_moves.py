"""What a journal held before an upgrade, or a move to PostgreSQL, can be found after it."""

import zipfile

from agent_reach import Task
from agent_reach.testing import Cluster
from agent_reach_router.journal import full_text
from agent_reach_router.journal.copy import copy
from tests.released.test_formats import FORMATS, cluster_in
from tests.router.gateway.stage import Calls


async def test_what_the_first_release_stored_is_found(tmp_path, http, outside):
    with zipfile.ZipFile(min(FORMATS.glob("*.zip"))) as archive:
        archive.extractall(tmp_path)
    async with cluster_in(tmp_path, await outside()) as cluster:
        api = Calls(http, cluster.router_url)
        causes = (await api.send("GET", "/v1/causes/tasks"))["items"]
        [cause] = [each for each in causes if each["example_id"] == "broken"]

        assert await api.tasks.ids(q="broke", state="failed") == ["broken"]
        assert await api.tasks.ids(q=cause["code"], cause=cause["cause"]) == ["broken"]
        assert [each["request_id"] for each in await api.log(q="once")] == ["once"]
        assert [each["task_id"] for each in await api.log(root_task_id="run")] == ["run"]


async def test_a_copy_in_postgresql_is_searched_like_its_source(tmp_path, postgres, monkeypatch):
    monkeypatch.setattr(full_text, "_PENDING_ROWS", 2)
    url, settings = postgres.new_journal(), {"data_dir": str(tmp_path)}
    async with Cluster(settings) as cluster, cluster.async_client() as client:
        for name in ("北京", "ACME", "北京市"):
            await client.submit_task(Task(tags=["absent"], payload={"for": name}))
    await copy(tmp_path, url)

    moved = Cluster(settings | {"router": {"journal": url}})
    async with moved as cluster, cluster.async_client() as client:
        found = await client.list_tasks(q="北京")
    assert [each.request.payload for each in found] == [{"for": "北京市"}, {"for": "北京"}]
