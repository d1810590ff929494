"""The SDK in a program of its own: importing, signals, forks and the program's end."""

import os
import signal
import sys
import textwrap

import pytest

from agent_reach import Task
from benchmarks.processes import wait_until
from tests.docs.running import in_background, output_of
from tests.sdk.fleet import instances


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


def test_importing_the_sdk_loads_no_server_code_and_starts_no_thread():
    source = "import agent_reach, sys, threading; print(threading.active_count(), *sys.modules)"
    threads, *modules = output_of(python(source)).split()

    unwanted = "agent_reach_", "agent_reach.server", "aiohttp.web_app", "jsonschema", "yaml", "rich"
    assert [name for name in modules if name.startswith((*unwanted, "pydantic", "sqlite"))] == []
    assert threads == "1"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_script_that_never_stops_its_agent_ends_quietly_and_leaves_the_registry(cluster, host):
    source = """
        from agent_reach import AgentRuntime, Client, Task

        AgentRuntime().start().skill("wait", approval_required=True)(lambda: None)
        client = Client()
        client.submit_task(Task(tags=["wait"]), callback=print)
        print(next(client.stream(Task(tags=["wait"]))).type)
    """
    env = {name: url.replace("127.0.0.1", host) for name, url in cluster.env.items()}

    assert output_of(python(source), env) == "held\n"
    assert instances(cluster) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_run_stops_cleanly_on_a_signal_and_its_forked_workers_stay_killable(
    cluster, run, tmp_path, number
):
    source = """
        import multiprocessing, time
        from agent_reach import AgentRuntime

        agent, forking = AgentRuntime(), multiprocessing.get_context("fork")

        @agent.skill
        def fork() -> int:
            ready = forking.Event()
            worker = forking.Process(target=lambda: (ready.set(), time.sleep(20)))
            worker.start()
            ready.wait()
            worker.terminate()
            worker.join()
            return worker.exitcode

        agent.run()
    """
    with in_background(python(source), tmp_path, cluster.env) as program:
        wait_until(lambda: instances(cluster))
        assert run("fork").output == -signal.SIGTERM
        program.popen.send_signal(number)

        assert program.popen.wait(30) == 0
        assert "Traceback" not in program.log
    assert instances(cluster) == []


def test_an_agent_made_before_a_fork_is_one_instance_in_each_worker(cluster, run, tmp_path):
    source = """
        import os, sys
        from agent_reach import AgentRuntime

        agent = AgentRuntime("worker")
        agent.skill("pid")(lambda: os.getpid())
        parent_is_alive, kept_open = os.pipe()
        for number in range(2):
            if os.fork() == 0:
                os.close(kept_open)
                agent.start()
                os.read(parent_is_alive, 1)
                os._exit(0)
            agent.start()  # so that the second worker is forked from a running agent
        agent.run()
    """
    with in_background(python(source), tmp_path, cluster.env):
        wait_until(lambda: len(instances(cluster)) == 3)
        pids = set()
        wait_until(lambda: pids.add(run("pid").output) or len(pids) == 3)


def test_a_killed_agents_process_pool_does_not_keep_its_hops(cluster, client, tmp_path):
    source = """
        import os
        from agent_reach import AgentRuntime, Hop

        agent = AgentRuntime("doomed")

        @agent.skill
        def work(hop: Hop):
            if os.fork() == 0:
                open("GATE").read()
                os._exit(0)
            hop.progress("forked")
            os.wait()

        agent.run()
    """
    os.mkfifo(gate := tmp_path / "gate")
    with in_background(python(source.replace("GATE", str(gate))), tmp_path, cluster.env) as program:
        wait_until(lambda: instances(cluster))
        next(e for e in client.stream(Task(task_id="t", tags=["work"])) if e.type == "progress")
        try:
            cluster.agent("heir").skill("work")(lambda: "done")
            program.kill()

            assert client.wait("t", 30).output == "done"
        finally:
            gate.write_text("")


def test_a_forked_child_may_use_and_close_its_parents_client(cluster, agent):
    agent.skill("echo")(lambda payload: payload)
    agent.skill("held", approval_required=True)(lambda: "approved")
    source = """
        import gc, os, signal, sys
        from agent_reach import Client, Task

        client = Client()
        held = client.submit_task(Task(task_id="t", tags=["held"]))
        future = client.submit_task(held.request, callback=id)
        client.get_task("t")
        if os.fork() == 0:
            signal.alarm(20)
            print(client.submit_task(Task(tags=["echo"], payload="child")).output, flush=True)
            client.close()
            del client, future
            gc.collect()
            sys.exit()
        print(os.wait()[1])
        client.approve("t", held.hold.hold_id)
        print(future.result(20).output)
    """
    command = [sys.executable, "-W", "ignore::DeprecationWarning", *python(source)[1:]]

    assert output_of(command, cluster.env).split() == ["child", "0", "approved"]


def test_clients_that_are_never_closed_do_not_use_up_the_descriptors(cluster):
    source = """
        import asyncio, resource
        from agent_reach import AsyncClient, Client, Task

        async def submit_side_by_side(client):
            await asyncio.gather(*(client.submit_task(Task(tags=["a"])) for _ in range(4)))

        async def main():
            for client in [AsyncClient(retry_sec=0) for _ in range(70)]:
                await submit_side_by_side(client)
            open("/dev/null").close()

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        for client in [Client(retry_sec=0) for _ in range(100)]:
            client.list_tasks()
        asyncio.run(main())
    """
    assert output_of(python(source), cluster.env) == ""
