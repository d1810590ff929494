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
    holders = [each for each in map(parse_network, networks) if address in each]
    if address.is_link_local and not any(each.is_link_local for each in holders):
        return f"{host} is link-local, and in no link-local network of the agent_networks"
    if holders or not networks:
        return None
    return f"{host} is not in the agent_networks"
