"""An agent inside an aiohttp shop. Its skill and the shop's pages share one loop and one stock.

Run it with `python examples/web_app.py`. In a real app, keep `offer_skills` and drop `main`.
"""

import asyncio
import os

import aiohttp
from aiohttp import web

from agent_reach import AgentRuntime, AsyncClient, Reject, Task
from agent_reach.testing import Cluster

STOCK = web.AppKey("stock", dict[str, int])


async def show_stock(request: web.Request) -> web.Response:
    return web.json_response(request.app[STOCK])


async def offer_skills(app: web.Application):
    """The agent lives for as long as the app."""
    agent = AgentRuntime("shop")

    @agent.skill
    async def reserve(item: str, count: int) -> dict[str, int]:
        """Set goods aside. It runs on the app's loop, so the stock needs no lock."""
        if not 0 < count <= app[STOCK].get(item, 0):
            raise Reject(f"cannot reserve {count} of {item}")
        app[STOCK][item] -= count
        return {"left": app[STOCK][item]}

    async with agent:
        yield


def make_app() -> web.Application:
    app = web.Application()
    app[STOCK] = {"kettle": 5, "teapot": 2}
    app.router.add_get("/stock", show_stock)
    app.cleanup_ctx.append(offer_skills)
    return app


async def main() -> None:
    async with Cluster() as cluster, aiohttp.ClientSession() as browser:
        os.environ.update(cluster.env)
        runner = web.AppRunner(make_app())
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        page = f"http://127.0.0.1:{runner.addresses[0][1]}/stock"

        print("The page shows", await (await browser.get(page)).json())
        order = Task(tags=["reserve"], payload={"item": "kettle", "count": 2})
        result = await AsyncClient().submit_task(order)
        print("The task", result.state, "with", result.output)
        print("The page shows", await (await browser.get(page)).json())
        await runner.cleanup()


asyncio.run(main())
