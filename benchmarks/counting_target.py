"""An unreliable outside system that writes down each deed it does: `PORT LEDGER_PATH`.

It ignores `Idempotency-Key`, so only the gateway stands between a repeat and a second deed.
"""

import asyncio
import random
import sys

from aiohttp import web

from benchmarks.echoes import serve
from benchmarks.processes import Ledger

# The last two do the deed and lose the reply.
MOODS = {"fine": 85, "busy": 9, "hangs up": 3, "504": 3}


def main(port, ledger_path):
    deeds = Ledger(ledger_path)

    async def handle(request):
        params, [mood] = await request.json(), random.choices(list(MOODS), list(MOODS.values()))
        if mood == "busy":
            return web.Response(status=503)
        deeds.add(
            f"{request.query['action']}|{params['deed']}|{request.headers['Idempotency-Key']}"
        )
        await asyncio.sleep(random.uniform(0, 0.1))  # so that faults strike in mid-call
        if mood == "hangs up" and request.transport:
            request.transport.abort()
        return web.json_response({"deed": params["deed"]}, status=504 if mood == "504" else 200)

    serve(port, handle)


if __name__ == "__main__":
    main(*sys.argv[1:])
