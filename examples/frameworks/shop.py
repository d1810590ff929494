"""The shop that the agents act on. It pays for every request, and knows nothing of repeats."""

from aiohttp import web

routes = web.RouteTableDef()
refunds = []


@routes.get("/orders/{order}")
async def look_up(request):
    order = request.match_info["order"]
    return web.json_response({"order": order, "status": "lost" if order == "17" else "delivered"})


@routes.post("/refunds")
async def refund(request):
    refunds.append(await request.json())
    return web.json_response({"refund": len(refunds)})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes(routes)
    web.run_app(app, host="127.0.0.1", port=8900)
