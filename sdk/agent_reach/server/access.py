"""Who is asking, and whether they may."""

import hmac
from functools import lru_cache
from typing import Literal

from aiohttp import web
from yarl import URL

from agent_reach.protocol.errors import AccessDenied
from agent_reach.server.settings import Identity, Role, Settings, hash_token, is_loopback

# Who may use a route: those with one of some roles, the other service, or all the world.
Audience = tuple[Role, ...] | Literal["service", "public"]

AGENT: Audience = ("agent",)
CALLER: Audience = ("caller", "operator")
OPERATOR: Audience = ("operator",)
ANY_IDENTITY: Audience = ("agent", "caller", "operator")

# Everyone, when no identities are configured.
ANYONE = Identity(id="anonymous", roles=("agent", "caller", "operator"), zones=("*",))
_NOBODY = Identity(id="anonymous", roles=(), may_offer=(), may_use=())


def admit(request: web.Request, audience: Audience, settings: Settings) -> Identity:
    if audience == "public":
        return _NOBODY
    if not settings.agents:
        _refuse_foreign(request)
    if audience == "service":
        expected = settings.service_token
        if expected and not hmac.compare_digest(_token_hash(request), hash_token(expected)):
            known = _token_hash(request) in settings.identities_by_token_hash
            detail = "this route is for routers, and needs the service_token"
            raise AccessDenied("service_only", detail, status=403 if known else 401)
        return _NOBODY
    if not settings.agents:
        return ANYONE
    identity = settings.identities_by_token_hash.get(_token_hash(request))
    if identity is None:
        detail = "send a known token as `Authorization: Bearer <token>`"
        raise AccessDenied("unauthenticated", detail, status=401)
    if not identity.enabled:
        raise AccessDenied("identity_disabled", f"the identity {identity.id} is switched off")
    if set(audience).isdisjoint(identity.roles):
        detail = f"this needs the role {' or '.join(audience)}, which {identity.id} lacks"
        raise AccessDenied("role_required", detail)
    return identity


def check_acts_as(identity: Identity, agent_id: str) -> None:
    if identity is not ANYONE and identity.id != agent_id:
        raise AccessDenied("not_your_agent", f"{identity.id} may not act as {agent_id}")


def _token_hash(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return hash_token(token.strip()) if scheme.lower() == "bearer" else ""


def _refuse_foreign(request: web.Request) -> None:
    """An open service trusts this machine, but not the web pages open in its browser."""
    host = request.headers.get("Host", "localhost")
    if not _names_this_machine(host):
        detail = "with no identities configured, the Host header must name loopback"
        raise AccessDenied("foreign_host", detail)
    origin = request.headers.get("Origin")
    if origin is not None and origin.lower() != f"http://{host.lower()}":
        detail = "with no identities configured, requests from other origins are refused"
        raise AccessDenied("foreign_origin", detail)


@lru_cache(maxsize=64)
def _names_this_machine(host: str) -> bool:
    try:
        return is_loopback(URL(f"http://{host}").host or "")
    except ValueError:
        return False
