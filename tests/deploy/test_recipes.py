"""Each recipe's own commands, variables and settings, as plain processes.

Only the places differ: hosts become loopback ports, and folders temporary ones.
"""

import contextlib
import json
import os
import re
import shlex
import urllib.error
import urllib.request
from typing import NamedTuple

import pytest
import yaml

from agent_reach import AgentRuntime, Client, Task
from agent_reach.protocol.errors import AccessDenied
from agent_reach_hosting.settings import RouterSettings
from agent_reach_hosting.settings.targets import Target
from benchmarks.ports import free_port
from benchmarks.processes import ROOT, Process, wait_until
from tests.docs.running import AGENT_REACH
from tests.system.telemetry.scraping import scrape

DEPLOY = ROOT / "deploy"
TOKENS = {f"{name}_TOKEN": f"{name}-secret" for name in ("SERVICE", "OPERATOR", "METRICS")}
MY_AGENT = "  - {id: mine, token: my-secret}\n"


class Unit(NamedTuple):
    address: str  # as the settings name it
    args: list[str]
    env: dict[str, str]
    ports: list[int]  # that the recipe opens and probes
    grace_sec: float | None


def compose(journal):
    services = yaml.safe_load((DEPLOY / "compose/compose.yaml").read_text())["services"]
    secrets = TOKENS | {"DB_PASSWORD": "unused"}
    for name, each in services.items():
        if "command" in each:
            ports = re.findall(r":(\d+)(?:/readyz|$)", each["healthcheck"]["test"][-1])
            ports += [each["ports"][0].rpartition(":")[2]]
            env = {k: secrets[re.match(r"\$\{(\w+)", v)[1]] for k, v in each["environment"].items()}
            grace_sec = float(each.get("stop_grace_period", "10s").removesuffix("s"))
            yield Unit(f"{name}:{ports[0]}", each["command"], env, [*map(int, ports)], grace_sec)


def kubernetes(journal):
    for name in ("registry", "router"):
        workload, service, _ = yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text())
        spec, [port] = workload["spec"], service["spec"]["ports"]
        pod = spec["template"]["spec"]
        [container] = pod["containers"]
        assert service["spec"]["selector"] == spec["template"]["metadata"]["labels"]
        env = TOKENS | {each["name"]: each.get("value", journal) for each in container["env"]}
        hosts = [service["metadata"]["name"]]
        if headless := spec.get("serviceName"):
            hosts = [
                f"{workload['metadata']['name']}-{n}.{headless}" for n in range(spec["replicas"])
            ]
        ports = [port["port"], container["ports"][0]["containerPort"]]
        grace_sec = pod.get("terminationGracePeriodSeconds")
        for host in hosts:
            yield Unit(f"{host}:{ports[0]}", container["args"], env, ports, grace_sec)


def systemd(journal):
    for name, port in (("registry", 8700), ("router", 8701)):
        text = (DEPLOY / f"systemd/agent-reach-{name}.service").read_text()
        keys = dict(re.findall(r"^(\w+)=(.*)", text, re.M))
        args, grace_sec = shlex.split(keys["ExecStart"])[1:], float(keys.get("TimeoutStopSec", 90))
        yield Unit(f"127.0.0.1:{port}", args, TOKENS, [port], grace_sec)


@contextlib.contextmanager
def running(units, settings, journal, folder):
    places = {unit.address: f"127.0.0.1:{free_port()}" for unit in units}
    by_service = {"registry": [], "router": []}
    with contextlib.ExitStack() as stack:
        for index, unit in enumerate(units):
            service, path = unit.args[-1], folder / f"{index}.yaml"
            listen = yaml.safe_load(settings)[service]["listen"]
            assert set(unit.ports) == {int(listen.rpartition(":")[2])}
            swaps = places | {listen: places[unit.address]}
            swaps["/var/lib/agent-reach"] = str(folder / str(index))
            swaps["postgresql://reach@postgres:5432/reach"] = journal
            text = settings
            for old, new in swaps.items():
                text = text.replace(old, new)
            # Nothing is left that could lead off this machine.
            assert set(re.findall(r"://(?:\w+@)?([\w.-]+)", text)) <= {"127.0.0.1"}
            path.write_text(text)
            args = [str(path) if a == "/etc/agent-reach/server.yaml" else a for a in unit.args]
            url, log = f"http://{places[unit.address]}", folder / f"{index}.log"
            process = Process([*AGENT_REACH, *args], log, os.environ | unit.env, url)
            stack.callback(process.start(wait=False).kill)
            by_service[service].append(process)
        for process in by_service["registry"] + by_service["router"]:
            wait_until(process.is_ready, timeout=60)
        yield by_service.values()


@pytest.mark.parametrize("recipe", [compose, kubernetes, systemd])
def test_a_recipe_runs_a_task_on_each_router_and_stops_cleanly(recipe, postgres, tmp_path):
    journal = postgres.new_journal()
    [settings] = (DEPLOY / recipe.__name__).rglob("server.yaml")
    units = list(recipe(journal))
    for unit in units:
        if unit.args[-1] == "router":
            request_sec = Target(id="any", base_url="http://127.0.0.1").longest_request_sec
            assert unit.grace_sec > RouterSettings().stop_timeout_sec + request_sec + 10

    with running(units, settings.read_text() + MY_AGENT, journal, tmp_path) as (
        registries,
        routers,
    ):
        # At the last registry, while the routers follow the first.
        with AgentRuntime("mine", registry=registries[-1].url, token="my-secret") as agent:
            agent.skill("echo", input_schema={}, output_schema={})(lambda payload: payload)
            wait_until(lambda: "echo" in json.dumps(listed(registries[0].url)))
            for router in routers:
                with Client(router.url, token="my-secret") as client:
                    task_id = client.submit_task(Task(tags=["echo"], payload=7)).task_id
                with Client(routers[0].url, token=TOKENS["OPERATOR_TOKEN"]) as operator:
                    assert operator.get_task(task_id).output == 7

        scraper = TOKENS["METRICS_TOKEN"]
        assert all(scrape(each.url, scraper) for each in registries + routers)
        with Client(routers[0].url, token=scraper) as client, pytest.raises(AccessDenied):
            client.submit_task(Task(tags=["echo"]))
        with pytest.raises(urllib.error.HTTPError, match="401"):
            scrape(routers[0].url)
        assert {each.terminate() for each in routers + registries} == {0}


def listed(registry_url):
    headers = {"Authorization": "Bearer my-secret"}
    request = urllib.request.Request(f"{registry_url}/v1/agents", None, headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)
