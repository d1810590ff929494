"""Where agents' endpoints may point. An agent chooses its endpoint, and routers will dial it."""

import ipaddress
from collections.abc import Sequence
from functools import lru_cache

parse_network = lru_cache(maxsize=256)(ipaddress.ip_network)


def refusal(host: str, networks: Sequence[str]) -> str | None:
    """Why this address may not be dialled. A name passes here, and its addresses are judged later.

    With no networks given, all but link-local addresses will do: clouds hand out credentials there.
    """
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    address = getattr(address, "ipv4_mapped", None) or address
    if not networks:
        return f"{host} is link-local (see agent_networks)" if address.is_link_local else None
    holders = [each for each in map(parse_network, networks) if address in each]
    if any(each.is_link_local or not address.is_link_local for each in holders):
        return None
    return f"{host} is not in the agent_networks"
