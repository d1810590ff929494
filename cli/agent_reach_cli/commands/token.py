"""`agent-reach token`."""

import secrets
from typing import get_args

import click

from agent_reach_cli import inputs
from agent_reach_cli.escapes import exact_json
from agent_reach_cli.screen import print_json
from agent_reach_hosting.settings import Identity, Role, hash_token


@click.command()
@click.argument("name", metavar="[ID]", default="my-agent")
@click.option(
    "--role",
    "roles",
    type=click.Choice(get_args(Role)),
    multiple=True,
    default=["agent", "caller"],
    show_default=True,
    help="Repeat it for several.",
)
@inputs.json_option
def token(name: str, roles: tuple[Role, ...], as_json: bool) -> None:
    """Make a token for the identity ID.

    The token goes to stdout and is stored nowhere. The lines for server.yaml, which hold only its
    hash, go to stderr.
    """
    secret = f"ar_{secrets.token_urlsafe(32)}"  # the prefix lets a scanner find one that leaks
    digest = hash_token(secret)
    entry = {"id": name, "roles": roles, "token_sha256": digest}
    inputs.shaped(entry, Identity, "the identity")
    if as_json:
        return print_json(entry | {"token": secret})
    click.echo(secret)
    return click.echo(
        "\n# Its holder sets AGENT_REACH_TOKEN to the token. Add this to server.yaml:\n"
        f"agents:\n  - id: {exact_json(name).replace('${', '$${')}\n"
        f"    roles: [{', '.join(roles)}]\n    token_sha256:\n      {digest}",
        err=True,
    )
