"""Start one service or both in this process. Only this module knows the two of them."""

import asyncio
import contextlib
import gc
import platform
import secrets
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import yaml
from msgspec.structs import replace

from agent_reach.net.jobs import Jobs
from agent_reach.protocol.errors import AgentReachError
from agent_reach_cli import workers
from agent_reach_hosting import http_server, log, settings_file
from agent_reach_hosting.config import Config
from agent_reach_hosting.settings import Address, Settings, is_loopback
from agent_reach_hosting.settings_file import SettingsError
from agent_reach_registry.service import RegistryService
from agent_reach_router.journal import postgres_url
from agent_reach_router.journal.copy import copy
from agent_reach_router.service import RouterService, load_plug_ins

__all__ = [
    "Only",
    "addresses_of",
    "check_journal_url",
    "checked_config",
    "copy_journal",
    "load_plug_ins",
    "run_until_signalled",
    "running",
    "running_for_dev",
    "settings_from",
]

Only = Literal["registry", "router"] | None
_OnFatal = Callable[[AgentReachError], None]

_DEV_STOP_SEC = 0.1  # with 0, calls that are being sent would be cut off too


class _Stop(asyncio.Event):
    """Set by a signal, or by a fault that a service finds only after it has begun to listen."""

    error: AgentReachError | None = None

    def fail(self, error: AgentReachError) -> None:
        self.error = error
        self.set()


def _log_fatal(error: AgentReachError) -> None:
    """Inside someone else's program, the service stays as it is: not ready."""
    log.warning("journal_lost", detail=error.detail)


def check_platform() -> None:
    if platform.system() == "Windows":
        detail = "the services need Linux or macOS; on Windows, run them in WSL or a container"
        raise AgentReachError("unsupported_platform", detail)


@contextlib.asynccontextmanager
async def running(settings: Settings, only: Only = None) -> AsyncIterator[dict[str, str]]:
    """Run the services for the length of the block, which gets their URLs by name."""
    check_platform()
    async with _running(checked_config(settings, None, only), only, None) as urls:
        yield urls


@contextlib.asynccontextmanager
async def running_for_dev(settings: Settings, path: Path | None) -> AsyncIterator[dict[str, str]]:
    """They follow the settings file. At the end their agent has gone, so no task is waited for."""
    config, jobs = checked_config(settings, path, None), Jobs()
    async with _running(config, None, None) as urls:
        if path:
            jobs.supervise(config.keep_current)
        try:
            yield urls
        finally:
            await jobs.stop()
            router = replace(config.current.router, stop_timeout_sec=_DEV_STOP_SEC)
            config.current = replace(config.current, router=router)


async def run_until_signalled(path: Path | None, only: Only, worker_count: int = 1) -> None:
    worker_config, stop = workers.read_worker_config(), _Stop()
    if worker_config:
        config = Config(worker_config.settings, path, worker_config.service_token)
    else:
        config = checked_config(settings_file.load(path) if path else Settings(), path, only)
    pool = workers.Workers(worker_count, config, path, stop.fail) if worker_count > 1 else None

    jobs = Jobs()

    def hang_up() -> None:
        jobs.spawn(config.try_reload("SIGHUP"))
        if pool:
            pool.send(signal.SIGHUP)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, hang_up)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    with log.to_stderr():
        async with (
            _running_as_worker(config, worker_config, stop)
            if worker_config
            else _running(config, only, pool, stop.fail)
        ):
            # What exists by now stays, and most later garbage has no cycles.
            gc.freeze()
            gc.set_threshold(20_000, 2, 5)
            watching = jobs.supervise(config.keep_current)
            await stop.wait()
            watching.cancel()
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # for someone who will not wait
            log.info("stopping")
        log.info("stopped")
    if stop.error:
        raise stop.error


@contextlib.asynccontextmanager
async def _running(
    config: Config, only: Only, pool: workers.Workers | None, on_fatal: _OnFatal = _log_fatal
) -> AsyncIterator[dict[str, str]]:
    settings = config.current
    async with contextlib.AsyncExitStack() as stack:
        listeners = {
            name: stack.enter_context(http_server.bind(name, address))
            for name, address in addresses_of(settings, only).items()
        }
        bound = {name: Address(*each.getsockname()[:2]) for name, each in listeners.items()}
        addresses = addresses_of(settings, None) | bound
        urls = {name: address.url(settings.tls) for name, address in addresses.items()}
        _make_data_dir(Path(settings.data_dir))
        for name, listener in listeners.items():
            await stack.enter_async_context(
                pool.running(listener, urls["registry"])
                if pool and name == "router"
                else _serving(name, config, listener, urls, on_fatal)
            )
            log.info("listening", service=name, url=urls[name], open=not settings.agents)
        yield {name: urls[name] for name in listeners}


@contextlib.asynccontextmanager
async def _running_as_worker(
    config: Config, worker_config: workers.WorkerConfig, stop: _Stop
) -> AsyncIterator[None]:
    listener = socket.socket(fileno=worker_config.listener_fd)
    async with _serving(
        "router", config, listener, {"registry": worker_config.registry_url}, stop.fail
    ):
        await config.try_reload("a worker's start")  # the file may have changed since the spawn
        workers.signal_ready(on_orphaned=stop.set)
        yield


@contextlib.asynccontextmanager
async def _serving(
    name: str,
    config: Config,
    listener: socket.socket,
    urls: dict[str, str],
    on_fatal: _OnFatal = _log_fatal,
) -> AsyncIterator[None]:
    """`urls` say where the other service is, unless the settings do."""
    settings = config.current
    service: http_server.Service = (
        RegistryService(config, settings.registry.router_urls or [urls["router"]])
        if name == "registry"
        else RouterService(config, settings.router.registry_urls or [urls["registry"]], on_fatal)
    )
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(service.close)
        await service.start()
        await stack.enter_async_context(http_server.serving(name, service, config, listener))
        stack.push_async_callback(service.drain)
        yield


async def copy_journal(settings: Settings, url: str) -> dict[str, int]:
    return await copy(Path(settings.data_dir), url)


def check_journal_url(settings: Settings, *, with_files: bool) -> None:
    """Nothing is dialled."""
    if (url := settings.router.journal) != "sqlite":
        (postgres_url.parse if with_files else postgres_url.check)(url)


def addresses_of(settings: Settings, only: Only) -> dict[str, Address]:
    listens = {"registry": settings.registry.listen, "router": settings.router.listen}
    return {name: Address.parse(at) for name, at in listens.items() if only in (None, name)}


def settings_from(mapping: Mapping[str, Any]) -> Settings:
    """`mapping` has the shape of server.yaml, and is checked as that is."""
    return settings_file.parse(yaml.safe_dump(mapping).encode(), "settings", {})


def checked_config(settings: Settings, path: Path | None, only: Only) -> Config:
    """Check the settings against the services that will run."""
    for name, address in addresses_of(settings, only).items():
        if not settings.agents and not is_loopback(address.host):
            raise SettingsError(
                f"{name}.listen is {address.host}, but with no identities the {name} is open "
                "to all and listens on loopback only; add identities under `agents`"
            )
    return Config(settings, path, None if only else secrets.token_urlsafe(32))


def _make_data_dir(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.NamedTemporaryFile(dir=path).close()
    except OSError as error:
        detail = f"cannot write to the data_dir {path}: {error.strerror}"
        raise AgentReachError("bad_data_dir", detail) from None
