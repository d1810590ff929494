"""Versions of the agent `writer`, whose skills answer with the version that ran them."""

import asyncio
from collections import Counter

from agent_reach import Fail, Handoff, Hop, Task
from tests.hosting.wire import NOWHERE, manifest, offer, send, skill

TRAFFIC = "/v1/agents/writer/traffic"


def turn(session_id, skill_id="write", **more):
    return Task(skill_id=skill_id, payload={}, session_id=session_id, **more)


def task(skill_id="write", **payload):
    return Task(skill_id=skill_id, payload=payload)


def versions(record):
    return [each.version for each in record.attempts if each.agent_id == "writer"]


def split(records):
    assert {each.state for each in records} == {"succeeded"}
    return Counter(each.output for each in records)


class Rollout:
    def __init__(self, cluster):
        self.cluster = cluster

    def deploy(self, version, **options):
        agent = self.cluster.agent("writer", version=version, **options)

        @agent.skill
        async def write(sec: float = 0):
            await asyncio.sleep(sec)
            return version

        @agent.skill(suspend_after_sec=0)
        async def pause(hop: Hop, then: str = "return", children: int = 0):
            """Waits for the signal `go`."""
            await hop.areceive("go")
            if then == "fail":
                raise Fail("as asked")
            if then == "hand_off":
                return Handoff({}, skill_id="write", payload={})
            asked = (hop.adelegate(task(), key=str(n)) for n in range(children))
            return [version, *(each.output for each in await asyncio.gather(*asked))]

        return agent

    def register(self, version, *skills, endpoint=NOWHERE):
        """An instance that nobody can reach."""
        body = manifest("writer", *skills or [skill("write")], endpoint=f"{endpoint}/{version}")
        reply = offer(self.cluster, body | {"version": version})
        assert reply.status == 201, reply.body
        return reply.json["instance_id"]

    def share(self, shares):
        reply = send(self.cluster.registry_url, "PUT", TRAFFIC, shares)
        assert reply.status == 200, reply.body
        self.settle()
        return reply.json

    def drain(self, agent, action="drain"):
        send(self.cluster.registry_url, "POST", f"/v1/instances/{agent.instance_id}/{action}")
        self.settle()

    def settle(self, router_url=None):
        """A router catches up with the registry before it lists candidates."""
        send(router_url or self.cluster.router_url, "GET", "/v1/candidates")

    def compare(self):
        reply = send(self.cluster.router_url, "GET", "/v1/versions/writer")
        assert reply.status == 200, reply.body
        return {each["version"]: each for each in reply.json["versions"]}
