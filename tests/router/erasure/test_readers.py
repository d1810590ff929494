import asyncio
import sys

from agent_reach import Task
from agent_reach_router.erasure import remains
from agent_reach_router.tasks import interventions
from tests.docs.running import output_of
from tests.released.test_first_release import released  # noqa: F401 (a fixture)

READ = """from agent_reach import Client
client = Client()
[task], [call] = client.list_tasks(), client.list_calls()
print(task.state, call.state, call.data, [each.type for each in client.stream(task.task_id)])"""


def test_every_event_that_says_who_did_what_outlasts_an_erasure():
    assert set(remains.DECISIONS) == set(interventions._ACTIONS)


async def test_the_first_releases_sdk_reads_erased_records(site, outside, released):  # noqa: F811
    it = await site((await outside()).target())
    await it.alice.submit_task(Task(task_id="t", tags=["nobody"]))
    await it.alice.reach("tickets", "create", task_id="t")
    await it.alice.erase("t")

    env = it.cluster.env | released | {"AGENT_REACH_TOKEN": "alice"}
    shown = await asyncio.to_thread(output_of, [sys.executable, "-c", READ], env, it.data_dir)

    assert shown == "unrouted delivered None ['erased', 'finished']\n"
