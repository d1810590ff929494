"""Start one service or both in this process. Only this module knows the two of them."""

import asyncio
import contextlib
import gc
import secrets
import signal
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from agent_reach.protocol.errors import AgentReachError
from agent_reach.server import hosting, log
from agent_reach.server.settings import Address, Config, Settings, is_loopback
from agent_reach.server.settings_file import SettingsError
from agent_reach_registry.service import RegistryService
from agent_reach_router.service import RouterService

Only = Literal["registry", "router"] | None


@contextlib.asynccontextmanager
async def running(settings: Settings, only: Only = None) -> AsyncIterator[dict[str, str]]:
    """Run the services for the length of the block, which gets their URLs by name."""
    listens = {"registry": settings.registry.listen, "router": settings.router.listen}
    addresses = {name: Address.parse(at) for name, at in listens.items() if only in (None, name)}
    config = Config(_completed(settings, addresses))
    async with contextlib.AsyncExitStack() as stack:
        listeners = {
            name: stack.enter_context(hosting.bind(name, address))
            for name, address in addresses.items()
        }
        urls = {name: Address(*each.getsockname()[:2]).url for name, each in listeners.items()}
        _make_data_dir(Path(settings.data_dir))
        own_registry = urls.get("registry") or Address.parse(settings.registry.listen).url
        for name, listener in listeners.items():
            service: hosting.Service = (
                RegistryService(config)
                if name == "registry"
                else RouterService(config, settings.router.registry_urls or [own_registry])
            )
            stack.push_async_callback(service.close)
            await service.start()
            runner = await hosting.serve(service, config, listener)
            stack.push_async_callback(runner.cleanup)
            stack.push_async_callback(service.drain)
            log.info("listening", service=name, url=urls[name], open=not settings.agents)
        yield urls


async def run_until_signalled(settings: Settings, only: Only) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with log.to_stderr():
        async with running(settings, only):
            # What exists by now stays, and most later garbage has no cycles.
            gc.freeze()
            gc.set_threshold(20_000, 20, 20)
            await stop.wait()
            log.info("stopping")
        log.info("stopped")


def _completed(settings: Settings, addresses: dict[str, Address]) -> Settings:
    """Check the settings against the services that will run, and fill in what they leave open."""
    if not settings.agents:
        for name, address in addresses.items():
            if not is_loopback(address.host):
                raise SettingsError(
                    f"{name}.listen is {address.host}, but with no identities the {name} is open "
                    "to all and listens on loopback only; add identities under `agents`"
                )
    elif settings.service_token is None:
        if len(addresses) == 1:
            raise SettingsError("with identities, a service that runs alone needs `service_token`")
        return replace(settings, service_token=secrets.token_urlsafe(32))
    return settings


def _make_data_dir(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.NamedTemporaryFile(dir=path).close()
    except OSError as error:
        detail = f"cannot write to the data_dir {path}: {error.strerror}"
        raise AgentReachError("bad_data_dir", detail) from None
