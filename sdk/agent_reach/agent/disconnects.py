"""Telling a lost connection to the router from a bug, when another's client has raised it.

The stock model and MCP clients are built on httpx or a fork of it, whose errors keep their request.
"""

from agent_reach.net.remote import Remote

# Not a read timeout: the router may be there, and waiting for a provider.
_NETWORK_FAULTS = {"NetworkError", "RemoteProtocolError", "ConnectTimeout"}
_MAX_CAUSES = 5


def is_from(router: Remote, error: BaseException | None, causes: int = _MAX_CAUSES) -> bool:
    if error is None or not causes:
        return False
    if isinstance(error, BaseExceptionGroup):
        return all(is_from(router, each, causes - 1) for each in error.exceptions)
    if _NETWORK_FAULTS.isdisjoint(each.__name__ for each in type(error).__mro__):
        return is_from(router, error.__cause__, causes - 1)
    return router.serves(str(getattr(getattr(error, "request", None), "url", "")))
