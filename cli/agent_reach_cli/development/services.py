"""The services that an agent is developed against: those that answer, or else new ones."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

from msgspec.structs import replace
from yarl import URL

from agent_reach.net.remote import Remote
from agent_reach.protocol.errors import Unavailable
from agent_reach_cli import launcher
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_hosting import settings_file
from agent_reach_hosting.settings import Settings, is_loopback

Service = Literal["registry", "router"]

VARIABLES: dict[Service, str] = {
    "registry": "AGENT_REACH_REGISTRY",
    "router": "AGENT_REACH_ROUTER",
}


@contextlib.asynccontextmanager
async def found_or_started(path: Path | None) -> AsyncIterator[tuple[dict[str, str], bool]]:
    """Their URLs by name, and whether they run in this process."""
    settings = settings_file.load(path) if path else Settings()
    own = {name: at.url(settings.tls) for name, at in launcher.addresses_of(settings, None).items()}
    urls: dict[str, str] = {it: os.environ.get(VARIABLES[it]) or own[it] for it in VARIABLES}
    silent = [name for name in VARIABLES if not await _answers(name, urls[name])]
    if not silent:
        yield urls, False
        return
    if len(silent) == 1:
        detail = f"no {silent[0]} answers at {urls[silent[0]]}, though the other service does"
        raise CommandError(Exit.UNAVAILABLE, f"{detail}; run both, or neither")
    for name in silent:
        if urls[name] != own[name]:
            section = replace(getattr(settings, name), listen=_listen_at(name, urls[name]))
            settings = replace(settings, **{name: section})
    logging.getLogger("agent_reach").addFilter(_is_news)
    async with launcher.running_for_dev(settings, path) as urls:
        yield urls, True


def _is_news(record: logging.LogRecord) -> bool:
    """The agent tells of a failed attempt itself, with its traceback."""
    return getattr(record, "event", None) != "attempt_failed"


async def _answers(name: Service, url: str) -> bool:
    remote = Remote(name, url, None)
    try:
        await remote.call("GET", "/healthz", timeout_sec=2, retry_sec=0)
    except Unavailable as error:
        return error.code != "unreachable"
    finally:
        await remote.close()
    return True


def _listen_at(name: Service, text: str) -> str:
    """A service that belongs elsewhere is not replaced by an empty one here."""
    url = None if "," in text else URL(text.strip())
    if not (url and url.scheme == "http" and is_loopback(url.host or "") and url.path == "/"):
        detail = f"no {name} answers at {text}; unset {VARIABLES[name]} to have one run here"
        raise CommandError(Exit.UNAVAILABLE, detail)
    return f"{url.host_subcomponent}:{url.port}"
