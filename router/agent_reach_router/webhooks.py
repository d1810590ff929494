"""Sends what is in the outbox, signed as Standard Webhooks, until each receiver has taken it."""

import asyncio
import base64
import contextlib
import hashlib
import hmac
import random
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

import aiohttp

from agent_reach.net.http import describe, open_session, retry_after_sec, with_sendable_login
from agent_reach.net.jobs import Jobs
from agent_reach.protocol import codec
from agent_reach.protocol.errors import Unavailable
from agent_reach.protocol.names import new_id
from agent_reach_hosting import log
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings import Settings, Webhook
from agent_reach_router.journal import outbox
from agent_reach_router.journal.journal import Journal

_POLL_SEC = 0.1
_AT_ONCE = 64
_TIMEOUT_SEC = 10
_FIRST_PAUSE_SEC = 0.5
_LONGEST_PAUSE_SEC = 3600
_MAX_TRIES = 36  # about a day
_UNWANTED_AFTER_SEC = 86400

# Makes what is sent of a message about a task, from all that `outbox.read_whole` gives.
Render = Callable[[bytes, bytes, bytes | None, Settings], bytes]


def urls_for(event: str, settings: Settings) -> list[str]:
    return [webhook.url for webhook in settings.webhooks if event in webhook.events]


def body_of(event: str, at: datetime, data: Any) -> bytes:
    return codec.to_json({"type": event, "timestamp": at, "data": data})


def messages(
    urls: list[str], body: bytes, task_id: str | None = None, revision: int | None = None
) -> list[outbox.Message]:
    return [outbox.Message(f"msg_{new_id()}", url, body, task_id, revision) for url in urls]


def signed_headers(key: bytes, message: outbox.Message, now: float) -> dict[str, str]:
    timestamp = str(int(now))
    signed = f"{message.message_id}.{timestamp}.".encode() + message.body
    signature = base64.b64encode(hmac.digest(key, signed, hashlib.sha256)).decode()
    return {
        "Content-Type": codec.JSON,
        "webhook-id": message.message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{signature}",
    }


class WebhookDispatcher:
    def __init__(self, journal: Journal, config: Config, render: Render) -> None:
        self._journal = journal
        self._config = config
        self._render = render

    def start(self, jobs: Jobs) -> None:
        jobs.supervise(self._keep_delivering)
        jobs.repeat(self._remove_unwanted)

    async def _keep_delivering(self) -> None:
        """Each receiver has its own loop, so that a slow one holds up no other."""
        loops: dict[str, asyncio.Task[None]] = {}
        jobs = Jobs()
        async with open_session(ssl=self._config.current.tls.trust or True) as session:
            try:
                while True:
                    loops = {url: loop for url, loop in loops.items() if not loop.done()}
                    for webhook in self._config.omissions.loaded.webhooks:
                        if webhook.url not in loops:
                            loops[webhook.url] = jobs.supervise(self._deliver_due, session, webhook)
                    await asyncio.sleep(_POLL_SEC)
            finally:
                await jobs.stop()

    async def _remove_unwanted(self) -> float:
        urls = [webhook.url for webhook in self._config.current.webhooks]
        await self._journal.write(outbox.remove_unwanted(urls, _UNWANTED_AFTER_SEC), "outbox")
        return 3600

    async def _deliver_due(self, session: aiohttp.ClientSession, webhook: Webhook) -> None:
        """Until nothing is due, or a reload changes the webhook."""
        with contextlib.suppress(Unavailable):
            while webhook in self._config.omissions.loaded.webhooks:
                if not await self._journal.read(outbox.any_due(webhook.url)):
                    return
                due = await self._journal.write(
                    outbox.claim_due(webhook.url, _AT_ONCE, _TIMEOUT_SEC + 2), "outbox"
                )
                tries = (self._deliver(session, webhook, each) for each in due)
                pauses_sec = dict(await asyncio.gather(*tries))
                await self._journal.write(outbox.settle(pauses_sec), "outbox")

    async def _deliver(
        self, session: aiohttp.ClientSession, webhook: Webhook, message: outbox.Message
    ) -> tuple[str, float | None]:
        """Returns the message's id, and the pause before its next try if it needs one."""
        asked_sec = None
        try:
            if message.task_id:
                parts = await self._journal.read(outbox.read_whole(message))
                message = message._replace(body=self._render(*parts, self._config.current))
            async with session.post(
                with_sendable_login(webhook.url),
                data=message.body,
                headers=signed_headers(webhook.key, message, time.time()),
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SEC),
                allow_redirects=False,
            ) as response:
                fault = None if 200 <= response.status < 300 else f"HTTP {response.status}"
                asked_sec = retry_after_sec(response.headers.get("Retry-After"))
        except aiohttp.ClientResponseError:  # its text holds the URL, which may hold a secret
            fault = "the reply is not HTTP"
        except (aiohttp.ClientError, TimeoutError) as error:
            fault = describe(error)
        except Exception as error:  # its words may hold the URL too
            fault = f"it cannot be sent ({type(error).__name__})"
        if fault is not None:
            event = "webhook_failed" if message.tries < _MAX_TRIES else "webhook_dropped"
            log.warning(event, message_id=message.message_id, tries=message.tries, detail=fault)
        if fault is None or message.tries >= _MAX_TRIES:
            return message.message_id, None
        pause_sec = _FIRST_PAUSE_SEC * 2 ** (message.tries - 1) * random.uniform(0.8, 1.2)
        return message.message_id, min(max(pause_sec, asked_sec or 0), _LONGEST_PAUSE_SEC)
