"""An unreliable outside system that writes down each side effect it does: `PORT LEDGER_PATH`.

It ignores `Idempotency-Key`, so only the gateway stands between a repeat and a second side effect.
"""

import asyncio
import random
import sys

from aiohttp import web

from benchmarks.echoes import serve
from benchmarks.processes import Ledger

# The last two do the side effect and lose the reply.
MOODS = {"fine": 85, "busy": 9, "hangs up": 3, "504": 3}


def main(port, ledger_path):
    side_effects = Ledger(ledger_path)

    async def handle(request):
        params, [mood] = await request.json(), random.choices(list(MOODS), list(MOODS.values()))
        if mood == "busy":
            return web.Response(status=503)
        side_effects.add(
            f"{request.query['action']}|{params['side_effect']}|{request.headers['Idempotency-Key']}"
        )
        await asyncio.sleep(random.uniform(0, 0.1))  # so that faults strike in mid-call
        if mood == "hangs up" and request.transport:
            request.transport.abort()
        return web.json_response(
            {"side_effect": params["side_effect"]}, status=504 if mood == "504" else 200
        )

    serve(port, handle)


if __name__ == "__main__":
    main(*sys.argv[1:])
