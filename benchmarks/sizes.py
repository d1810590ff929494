"""One job for each direction in which work can grow, and the services that `scale` runs them on."""

import contextlib
import http.client
import json
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

from agent_reach import AgentRuntime, Client, Handoff, Hop, Task
from benchmarks.processes import Deployment, cpu_sec

HEADROOM_MIB = 256
CONNECTIONS = 32
SETTINGS = {
    "registry": {"ttl_sec": 3600},
    "router": {"task_timeout_sec": 3600},
    "flows": [{"id": "each", "steps": [{"id": "one", "for_each": "input", "skill_id": "relay"}]}],
}


class Row(TypedDict):
    number: int
    text: str


def echo(rows: list[Row]) -> list[Row]:
    return rows


async def relay(left: int) -> Handoff[int] | int:
    if left == 1:
        return left
    return Handoff(left, skill_id="relay", payload={"left": left - 1}, already_done=[str(left)])


async def chatter(count: int, hop: Hop) -> None:
    for number in range(count):
        hop.progress({"number": number})


class Stage(Deployment):
    """The services as processes, with an agent and a caller in this one."""

    def __init__(self, settings=None):
        super().__init__(SETTINGS | (settings or {}))
        self._exits = contextlib.ExitStack()

    def __enter__(self):
        super().__enter__()
        self.services = self.registry, self.router
        self.agent = AgentRuntime("worker", registry=self.registry_url, router=self.router_url)
        for handler in (echo, relay, chatter):
            self.agent.skill(handler)
        self._exits.callback(self.agent.start().stop, 0)
        self.client = self._exits.enter_context(Client(self.router_url))
        return self

    def __exit__(self, *exc_info):
        self._exits.close()
        super().__exit__()

    def succeed(self, **fields):
        record = self.client.submit_task(Task(**fields))
        assert record.state == "succeeded", record.error or record.reasons
        return record

    def cpu_sec(self):
        return sum(cpu_sec(each.popen.pid) for each in self.services)

    def settled_cpu_sec(self):
        """A service may go on reading a request after it has answered."""
        before = -1
        while (now := self.cpu_sec()) - before > 0.015:
            before = now
            time.sleep(0.3)
        return now

    def memory_mib(self, field):
        return sum(each.memory_mib(field) for each in self.services)

    def reset_peak_mib(self):
        for each in self.services:
            Path(f"/proc/{each.popen.pid}/clear_refs").write_text("5")
        return self.memory_mib("VmHWM")

    def cap_memory(self):
        """Not RLIMIT_AS, which counts 64 MiB that each new thread reserves and never uses."""
        for each in self.services:
            cap = int(each.memory_mib("VmData") + HEADROOM_MIB) << 20
            resource.prlimit(each.popen.pid, resource.RLIMIT_DATA, (cap, cap))


def connect(url):
    return contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=120))


def ask(connection, method, path, body=None):
    connection.request(method, path, body and json.dumps(body))
    reply = connection.getresponse()
    answer = json.loads(reply.read() or "null")
    assert reply.status < 300, answer
    return answer


def manifest(stage, agent_id, skill_ids):
    """Each skill has a schema of its own. The registry answers the router's checks."""
    skills = [
        {"skill_id": each, "input_schema": {"required": [each]}, "output_schema": {}}
        for each in skill_ids
    ]
    return {"agent_id": agent_id, "skills": skills, "runtime": {"endpoint": stage.registry_url}}


def ask_all(url, requests):
    """The answers, in no order. The requests go over many connections, as a fleet's would."""

    def ask_in_turn(share):
        with connect(url) as connection:
            return [ask(connection, *request) for request in share]

    shares = [requests[start::CONNECTIONS] for start in range(CONNECTIONS)]
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return [answer for answers in pool.map(ask_in_turn, shares) for answer in answers]


def come_and_go(stage, manifests):
    """Agents register, each of their skills is routed to, and they leave."""
    leases = ask_all(stage.registry_url, [("POST", "/v1/agents", each) for each in manifests])
    names = [skill["skill_id"] for each in manifests for skill in each["skills"]]
    routes = [("POST", "/v1/route", {"skill_id": name, "payload": {name: 1}}) for name in names]
    assert {each["state"] for each in ask_all(stage.router_url, routes)} == {"routed"}
    paths = [f"/v1/instances/{each['instance_id']}" for each in leases]
    ask_all(stage.registry_url, [("DELETE", path) for path in paths])


def payload(stage, kilobytes):
    rows = [{"number": number, "text": "x" * 75} for number in range(10 * kilobytes)]
    assert stage.succeed(skill_id="echo", payload={"rows": rows}).output == rows


def context(stage, kilobytes):
    facts = [f"{number:097}" for number in range(10 * kilobytes)]
    stage.succeed(
        skill_id="relay", payload={"left": 3}, context={"collected": {"key_facts": facts}}
    )


def skills(stage, count):
    come_and_go(stage, [manifest(stage, "wide", [f"skill-{number}" for number in range(count)])])


def hops(stage, count):
    assert len(stage.succeed(skill_id="relay", payload={"left": count}).attempts) == count


def events(stage, count):
    streamed = stage.client.stream(Task(skill_id="chatter", payload={"count": count}))
    assert sum(each.type == "progress" for each in streamed) == count


def agents(stage, count):
    come_and_go(
        stage, [manifest(stage, f"agent-{each}", [f"skill-{each}"]) for each in range(count)]
    )


def for_each(stage, count):
    assert stage.succeed(flow="each", payload=[{"left": 1}] * count).output == [1] * count


# The job, its usual size, and the unit. Ten times each is within the default limits.
DIRECTIONS = {
    "payload": (payload, 100, "kB"),
    "context": (context, 25, "kB"),
    "skills": (skills, 100, "skills"),
    "hops": (hops, 3, "hops"),
    "events": (events, 900, "notes"),
    "agents": (agents, 1000, "agents"),
    "for_each": (for_each, 1000, "items"),
}
