"""The SDK in a program of its own: importing, signals, forks and the program's end."""

import signal
import sys
import textwrap
import tomllib

import pytest

from benchmarks.processes import ROOT, wait_until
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


def test_every_package_of_the_wheel_is_marked_as_typed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]

    assert [(ROOT / each / "py.typed").exists() for each in packages] == [True] * 3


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
