"""Whether an endpoint can be dialled, found without sending it a hop."""

import asyncio

import aiohttp

from agent_reach.net.http import describe
from agent_reach.protocol import frames
from agent_reach.protocol.manifest import Runtime
from agent_reach_router.transports.channel import CONNECT_TIMEOUT_SEC

_TRIES = 2  # the first may take a pooled connection that the agent has just closed


async def dial_fault(session: aiohttp.ClientSession, runtime: Runtime) -> str | None:
    """None if a link opens there, or over `http` if anything at all answers."""
    for _ in range(_TRIES):
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_SEC):
                await _knock(session, runtime)
        except (aiohttp.ClientConnectorError, TimeoutError, ValueError) as error:
            return describe(error)
        except aiohttp.ClientError as error:
            fault = describe(error)
        else:
            return None
    return fault


async def _knock(session: aiohttp.ClientSession, runtime: Runtime) -> None:
    headers = {"Authorization": f"Bearer {runtime.auth_token}"} if runtime.auth_token else {}
    if runtime.transport == "link":
        socket = await session.ws_connect(
            runtime.endpoint,
            protocols=[frames.SUBPROTOCOL],
            headers=headers,
            timeout=aiohttp.ClientWSTimeout(ws_close=1),
        )
        await socket.close()
    else:
        headers["Connection"] = "close"
        async with session.options(runtime.endpoint, headers=headers, allow_redirects=False):
            pass
