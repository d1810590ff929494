"""Requests and answers that are past the default limits. Each case returns the code that it got."""

import contextlib
import http.client
import itertools
import json
import select
import socket
import zlib

from yarl import URL

from agent_reach import Task
from benchmarks.sizes import manifest

MIB = 1 << 20


def post(url, path, headers, chunks):
    """Like curl, it stops sending once there is an answer."""
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", *headers, "", ""]
    with socket.create_connection((URL(url).host, URL(url).port), timeout=60) as link:
        link.sendall("\r\n".join(lines).encode())
        with contextlib.suppress(ConnectionError):
            for chunk in chunks:
                if select.select([link], [link], [])[0]:
                    break
                link.sendall(chunk)
        with http.client.HTTPResponse(link) as reply:
            reply.begin()
            return f"{reply.status} {json.loads(reply.read())['code']}"


def post_whole(url, path, body, *headers):
    return post(url, path, [f"Content-Length: {len(body)}", *headers], [body])


def declared_length(stage):
    return post(stage.router_url, "/v1/tasks", [f"Content-Length: {10_000 * MIB}"], [])


def endless_body(stage):
    chunk = b"10000\r\n" + b" " * 0x10000 + b"\r\n"
    headers = ["Transfer-Encoding: chunked"]
    return post(stage.router_url, "/v1/tasks", headers, itertools.repeat(chunk))


def gzip_bomb(stage):
    """After a full flush a block stands alone, so it can be repeated without compressing again."""
    packer = zlib.compressobj(9, wbits=31)
    first, block = (packer.compress(b" " * MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    return post_whole(stage.router_url, "/v1/tasks", first + block * 2047, "Content-Encoding: gzip")


def nesting(stage):
    body = b'{"skill_id": "echo", "payload": ' + b"[" * MIB + b"]" * MIB + b"}"
    return post_whole(stage.router_url, "/v1/tasks", body)


def context(stage):
    facts = [f"{number:097}" for number in range(26_000)]
    task = {"skill_id": "echo", "context": {"collected": {"key_facts": facts}}}
    return post_whole(stage.router_url, "/v1/tasks", json.dumps(task).encode())


def skills(stage):
    wide = manifest(stage, "wide", [f"skill-{number}" for number in range(10_000)])
    return post_whole(stage.registry_url, "/v1/agents", json.dumps(wide).encode())


def answer(stage):
    @stage.agent.skill
    async def flood() -> str:
        return "x" * 40 * MIB

    return ending(stage, skill_id="flood")


def hops(stage):
    return ending(stage, skill_id="relay", payload={"left": 320})


def items(stage):
    return ending(stage, flow="each", payload=[0] * 1_000_000)


def events(stage):
    record = stage.succeed(skill_id="chatter", payload={"count": 100_000})
    kept = sum(each.type == "progress" for each in stage.client.events(record.task_id))
    return f"{record.state} with {round(kept, -2):,} notes"


def ending(stage, **fields):
    record = stage.client.submit_task(Task(**fields))
    return f"{record.state} {record.error and record.error.code}"


CASES = {
    "A declared length of 10 GB": (declared_length, "413 body_too_large"),
    "A chunked body with no end": (endless_body, "413 body_too_large"),
    "2 MB of gzip that hold 2 GiB": (gzip_bomb, "413 body_too_large"),
    "A million levels of nesting": (nesting, "422 nested_too_deep"),
    "A context of 2.6 MB": (context, "422 context_too_large"),
    "A manifest with 10,000 skills": (skills, "422 too_many_skills"),
    "An agent's answer of 40 MiB": (answer, "failed output_too_large"),
    "A chain of 320 hops": (hops, "failed too_many_hops"),
    "A `for_each` over a million items": (items, "failed bad_expression"),
    "100,000 notes": (events, "succeeded with 10,000 notes"),
}
