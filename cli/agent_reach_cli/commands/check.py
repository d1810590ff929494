"""`agent-reach check`."""

import asyncio
import os
import socket
from functools import partial
from pathlib import Path

import click
from click.core import ParameterSource

from agent_reach.protocol.errors import AgentReachError
from agent_reach_cli import compatibility, exits, flow_check, inputs, launcher, model_check
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.screen import Screen, print_json, styled
from agent_reach_cli.session import Session, run, url_option
from agent_reach_hosting import settings_file
from agent_reach_hosting.settings import Address, Settings
from agent_reach_hosting.settings.targets import Target
from agent_reach_hosting.settings_file import SettingsError

_FOR_SETTINGS = {"config", "only", "elsewhere"}
_FOR_A_MANIFEST = {"since", "limit"}
_EVERYWHERE = {"0.0.0.0", "::"}


@click.command()
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--config", type=click.Path(path_type=Path), help="FILE, as `serve` takes it.")
@click.option("--only", type=click.Choice(["registry", "router"]), help="As for `serve`.")
@click.option("--elsewhere", is_flag=True, help="Skip this machine's addresses and folders.")
@click.option("--manifest", metavar="FILE", help="Check this manifest instead; - for stdin.")
@inputs.since_option
@inputs.limit_option(200, "The most tasks to try a manifest on.")
@url_option("router")
@inputs.json_option
def check(
    file: Path | None,
    config: Path | None,
    only: launcher.Only,
    elsewhere: bool,
    manifest: str | None,
    since: str | None,
    limit: int,
    url: str | None,
    as_json: bool,
) -> None:
    """Check that `serve` would accept FILE (server.yaml), and start nothing.

    Flows are also compared with the skills that the router has now, which may give warnings.
    So may a model target with no prices.

    With --manifest, show instead which of the agent's recent payloads and outputs its new schemas
    would refuse, and at which field.

    The exit code is 1 if a fault is found.
    """
    _refuse_unused(_FOR_A_MANIFEST if manifest is None else _FOR_SETTINGS | {"file"})
    if manifest is not None:
        body = partial(compatibility.check, file=manifest, since=since, limit=limit)
        return run(Session("router", url, as_json), body)
    if file and config:
        raise click.UsageError("give FILE or --config, not both")
    path = file or config or Path("server.yaml")
    try:
        settings = _checked(path, only, elsewhere)
    except AgentReachError as error:
        if as_json:
            print_json({"ok": False, "error": error.detail, "warnings": []})
        raise CommandError(Exit.FAILED, error.detail) from None
    warnings = [] if only == "registry" else [*model_check.warnings(settings, elsewhere=elsewhere)]
    warnings += _about_flows(settings, url) if settings.flows else []
    imported = [target for target in settings.targets if target.openapi]
    for target in imported:
        skipped = target.skipped.items()
        warnings += [f"{target.id}:{name} was not imported: {why}" for name, why in skipped]
    if as_json:
        actions = {"actions": {it.id: [*(it.actions or ())] for it in imported}} if imported else {}
        return print_json({"ok": True, "error": None, "warnings": warnings, **actions})
    _show(path, settings, only)
    for target in imported:
        _show_actions(target)
    for each in warnings:
        Screen(stderr=True).hanging([styled("Warning: ", "yellow")], each)


def _about_flows(settings: Settings, url: str | None) -> list[str]:
    """The file may be checked before any router runs, so one that is away is no fault."""
    own = Address.parse(settings.router.listen).url(settings.tls)
    session = Session("router", url or os.environ.get("AGENT_REACH_ROUTER") or own, False)
    try:
        return asyncio.run(flow_check.warnings(session, settings))
    except (AgentReachError, CommandError) as error:
        cause = error.message if isinstance(error, CommandError) else exits.explained(error)
        return [f"the flows were not compared with live skills: {cause}"]


def _refuse_unused(names: set[str]) -> None:
    ctx = click.get_current_context()
    for param in ctx.command.params:
        if param.name in names and ctx.get_parameter_source(param.name) != ParameterSource.DEFAULT:
            how = "needs" if param.name in _FOR_A_MANIFEST else "does not go with"
            raise click.UsageError(f"{param.get_error_hint(ctx)} {how} --manifest")


def _checked(path: Path, only: launcher.Only, elsewhere: bool) -> Settings:
    settings = settings_file.load(path)
    launcher.checked_config(settings, path, only)
    addresses = launcher.addresses_of(settings, only)
    if len(addresses) == 2 and _collide(*addresses.values()):
        raise SettingsError("registry.listen and router.listen need different ports")
    if "router" in addresses:
        launcher.check_journal_url(settings, with_files=not elsewhere)
    if not elsewhere:
        for name, address in addresses.items():
            _check_host(name, address.host)
        _check_data_dir(Path(settings.data_dir))
        if "router" in addresses:
            launcher.load_plug_ins(settings)
    return settings


def _collide(one: Address, other: Address) -> bool:
    hosts = {one.host, other.host}
    return one.port == other.port != 0 and (len(hosts) == 1 or bool(hosts & _EVERYWHERE))


def _check_host(name: str, host: str) -> None:
    """Not its port, which the service that is about to be restarted may well hold."""
    try:
        family, *_, where = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind(where)
    except (OSError, UnicodeError):
        raise SettingsError(f"{name}.listen: {host} is not an address of this machine") from None


def _check_data_dir(path: Path) -> None:
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise SettingsError(f"data_dir: {nearest} is not a folder that can be written to")


def _show(path: Path, settings: Settings, only: launcher.Only) -> None:
    screen, identities = Screen(), len(settings.agents)
    screen.line(f"{path} is ", styled("good", "green"), ".")
    screen.fields(
        [
            ("registry", None if only == "router" else settings.registry.listen),
            ("router", None if only == "registry" else settings.router.listen),
            ("data_dir", settings.data_dir),
            ("identities", str(identities or "none, so open to all on this machine")),
            ("targets", ", ".join(each.id for each in settings.targets if not each.api)),
            (
                "models",
                ", ".join(f"{each.id} ({each.api})" for each in settings.targets if each.api),
            ),
            ("flows", ", ".join(flow.id for flow in settings.flows)),
            ("schedules", ", ".join(schedule.id for schedule in settings.schedules)),
            ("webhooks", str(len(settings.webhooks) or "")),
        ]
    )


def _show_actions(target: Target) -> None:
    screen, actions = Screen(), target.actions or {}
    screen.line(f"The actions of {target.id}:")
    screen.fields(
        [(name, f"{it.method} {it.path.partition('?')[0]}") for name, it in actions.items()]
    )
