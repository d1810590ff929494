"""The benchmarks' programs: `echo|sink|mute PORT`, `proxy PORT URL` and `agent`."""

import asyncio
import os
import sys

import aiohttp
import uvloop
from aiohttp import web

from agent_reach import AgentRuntime


def serve(port, handler, *contexts, **options):
    loop = uvloop.new_event_loop() if os.environ.get("UVLOOP") else None

    async def ready(request):
        return web.Response()

    app = web.Application()
    app.add_routes(
        [web.post("/", handler), web.post("/v1/{rest:.*}", handler), web.get("/readyz", ready)]
    )
    app.cleanup_ctx.extend(contexts)
    web.run_app(
        app, host="127.0.0.1", port=int(port), access_log=None, print=None, loop=loop, **options
    )


def echo(port):
    async def handle(request):
        return web.json_response(await request.json())

    serve(port, handle)


def sink(port):
    async def handle(request):
        await request.read()
        return web.Response(status=204)

    serve(port, handle)


def mute(port):
    async def handle(request):
        await asyncio.Event().wait()

    serve(port, handle)


def proxy(port, echo_url):
    """The least that any router must do: take a request, pass it on, and pass the reply back."""
    key = web.AppKey("session", aiohttp.ClientSession)

    async def session(app):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as app[key]:
            yield

    async def handle(request):
        async with request.app[key].post(echo_url, data=await request.read()) as reply:
            return web.Response(body=await reply.read(), content_type="application/json")

    serve(port, handle, session)


def agent():
    runtime = AgentRuntime("echo-agent")

    @runtime.skill
    async def echo(text: str) -> dict[str, str]:
        return {"text": text}

    runtime.run()


if __name__ == "__main__":
    {"echo": echo, "sink": sink, "mute": mute, "proxy": proxy, "agent": agent}[sys.argv[1]](
        *sys.argv[2:]
    )
