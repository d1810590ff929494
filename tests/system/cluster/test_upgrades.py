"""A rolling restart under load, and a backup restored, as the production guide describes them."""

import asyncio
import contextlib
import sqlite3
import subprocess

import pytest

from benchmarks.processes import wait_until
from tests.router.tasks.stage import done, echo, silence
from tests.system.crashes.conftest import Site


def restart(site, agent):
    """Returns once it has been given work again."""
    assert agent.terminate() == 0
    name, earlier = agent.args[3], site.starts.counts()
    agent.start()
    wait_until(lambda: any(each.endswith(name) for each in site.starts.counts() - earlier), 60)


@pytest.mark.timeout(300)  # twelve starts of Python, on a machine that may be loaded
@pytest.mark.long
def test_a_rolling_restart_of_every_process_under_load_fails_no_task(postgres):
    router = {"journal": postgres.new_journal(), "stop_timeout_sec": 0.3}
    with Site({"registry": {"ttl_sec": 6}, "router": router}, routers=2, registries=2) as site:
        agents = site.agents(link="link", http="http")
        longer_than_it_all = site.in_mid_handler("slow", 6)

        with site.steady_load(callers=4) as records:
            for service in (*site.registries, *site.routers):
                assert service.terminate() == 0
                service.start()
            site.open_gate()
            for agent in agents:
                restart(site, agent)

        records += [future.result(60) for future in longer_than_it_all]
        assert {record.state for record in records} == {"succeeded"}
        assert site.starts.counts() == {f"{each.task_id} {each.output}": 1 for each in records}
        assert "Traceback" not in "".join(each.log for each in (*site.registries, *site.routers))


async def run(*command):
    await asyncio.to_thread(subprocess.run, command, check=True)


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_a_backup_made_while_the_router_runs_restores_tasks_of_every_kind(
    site, request, program, tmp_path, kind
):
    registry, backup, journal = await site.registry(), tmp_path / "backup", "sqlite"
    if kind == "postgres":
        journal = request.getfixturevalue("postgres").new_database()
    router = await site.router(registry, router={"journal": journal, "lease_sec": 0.5})
    api, agents, file = router.api, site.agents(registry), router.data_dir / "journal.sqlite"
    await agents.add("echo")
    await agents.add("pay", done("paid"), approval_required=True)
    slow = await agents.add("slow", silence, echo)
    finished = await api.run("echo", payload={"名": 2**70})
    held, running = await api.run("pay"), await api.start("slow")
    await slow.request()

    if kind == "sqlite":
        with contextlib.closing(sqlite3.connect(file)) as live:
            live.execute("VACUUM INTO ?", [str(backup)])
    else:
        await run(program("pg_dump"), "-Fc", "-f", backup, journal)
    await api.run("echo", task_id="later")
    await router.stop()
    if kind == "sqlite":
        for each in router.data_dir.glob("journal.sqlite*"):
            each.unlink()
        backup.rename(file)
    else:
        journal = request.getfixturevalue("postgres").new_database()
        await run(program("pg_restore"), "--no-owner", "-d", journal, backup)
    await router.start(journal=journal)

    assert await api.get(finished["task_id"]) == finished
    await api.decide(held, "approve")
    assert (await api.final(held["task_id"]))["output"] == "paid"
    assert (await api.final(running))["state"] == "succeeded"
    assert await api.refusal("GET", "/later") == (404, "unknown_task")
