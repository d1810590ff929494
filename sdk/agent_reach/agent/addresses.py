"""Where an instance listens, and the address that it tells routers."""

import contextlib
import ipaddress
import os
import socket

from yarl import URL

from agent_reach.protocol.errors import AgentReachError, Unavailable, invalid_field


def listen(
    host: str | None, port: int, endpoint: str | None, registry_url: str, scheme: str
) -> tuple[socket.socket, str]:
    """A listening socket and its endpoint. By default, at the address facing the registry."""
    if endpoint is not None and not port:
        url = _dialled(endpoint)
        port = url.explicit_port or 0
        if host is None and _is_own_address(url.host or ""):
            host = url.host
    if host is None:
        host = _local_address_towards(registry_url)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=1024)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise AgentReachError("cannot_listen", f"cannot listen on {host}:{port}: {cause}") from None
    bound, port = listener.getsockname()[:2]
    if ipaddress.ip_address(bound).is_unspecified:  # a fine address to bind, and none to dial
        bound = _local_address_towards(registry_url)
        if (family == socket.AF_INET6) != (":" in bound):
            listener.close()
            everywhere = ("::", port)
            listener = socket.create_server(
                everywhere, family=family, backlog=1024, dualstack_ipv6=True
            )
    return listener, endpoint or str(
        URL.build(scheme=scheme, host=bound, port=port, path="/execute")
    )


def close_after_fork(address: tuple[str, int]) -> None:
    """Drop this process's copies of the sockets at `address`: a link, or a listener and its own.

    While a child holds them, routers cannot see that the agent has died. The descriptors stay
    taken, so that the objects which name them can close nothing else.
    """
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # or a look at a socket would make it non-blocking for both
    with contextlib.suppress(OSError), open(os.devnull) as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # it is no socket
                if _is_at(descriptor, *address):
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
    socket.setdefaulttimeout(timeout)


def _is_at(descriptor: int, host: str, port: int) -> bool:
    probe = socket.socket(fileno=descriptor)
    try:
        is_tcp = probe.type == socket.SOCK_STREAM and probe.family != socket.AF_UNIX
        own_host, own_port = probe.getsockname()[:2] if is_tcp else (None, None)
    finally:
        probe.detach()
    return own_port == port and host in (own_host, "0.0.0.0", "::")


def _dialled(endpoint: str) -> URL:
    """An endpoint that has to supply the port. No fixed URL could lead to a random one."""
    try:
        if (url := URL(endpoint)).explicit_port:
            return url
    except ValueError as error:
        raise invalid_field("/runtime/endpoint", f"is not a URL: {error}") from None
    detail = f"{endpoint} is not a URL with a port; add one, or give port= to listen on"
    raise invalid_field("/runtime/endpoint", detail)


def _is_own_address(host: str) -> bool:
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((host, 0))
    except (ValueError, OSError):
        return False
    return True


def _local_address_towards(url: str) -> str:
    """Connecting a UDP socket sends nothing, but makes the kernel pick the address it would use."""
    target = URL(url)
    try:
        found = socket.getaddrinfo(target.host, target.port, type=socket.SOCK_DGRAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        detail = f"cannot reach the registry at {url}: {error.strerror}"
        raise Unavailable("unreachable", detail) from None
