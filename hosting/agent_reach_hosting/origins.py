"""Keeping other sites' pages out of the API.

A page needs no token of its own where the service is open, or where a proxy adds one to whatever
the browser sends. Programs send no `Origin`, and are not affected.
"""

from functools import lru_cache

from aiohttp import web
from yarl import URL

from agent_reach.protocol.errors import AccessDenied
from agent_reach_hosting.settings import Settings, is_loopback


def refuse_foreign(request: web.Request, settings: Settings) -> None:
    """An open service checks `Host` too, since any site can point its own name at loopback."""
    if not settings.agents and not _names_this_machine(request.headers.get("Host", "localhost")):
        detail = "with no identities configured, the Host header must name loopback"
        raise AccessDenied("foreign_host", detail)
    origin = request.headers.get("Origin")
    if origin is None or _is_own(origin, request):
        return
    if not any(_is_same(origin, each) for each in settings.allowed_origins):
        detail = "requests from a page of another origin are refused, unless allowed_origins has it"
        raise AccessDenied("foreign_origin", detail)


def is_https(request: web.Request) -> bool:
    """As the browser sees it."""
    return request.secure or _forwarded(request, "Proto") == "https"


def _is_own(origin: str, request: web.Request) -> bool:
    """A proxy may end TLS or change `Host` without saying so. No page can set `Sec-Fetch-Site`."""
    if request.headers.get("Sec-Fetch-Site") == "same-origin":
        return True
    schemes = ["https"] if is_https(request) else ["http", "https"]
    hosts = filter(None, (request.headers.get("Host"), _forwarded(request, "Host")))
    return any(_is_same(origin, f"{scheme}://{host}") for host in hosts for scheme in schemes)


def _is_same(origin: str, other: str) -> bool:
    try:
        one, two = ((url.scheme, url.host, url.port) for url in (URL(origin), URL(other)))
    except ValueError:
        return False
    return one == two


def _forwarded(request: web.Request, name: str) -> str:
    return request.headers.get(f"X-Forwarded-{name}", "").partition(",")[0].strip().lower()


@lru_cache(maxsize=64)
def _names_this_machine(host: str) -> bool:
    try:
        return is_loopback(URL(f"http://{host}").host or "")
    except ValueError:
        return False
