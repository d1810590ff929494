"""Who is asking, and whether they may."""

import hmac
from functools import lru_cache
from typing import Literal

from aiohttp import web
from yarl import URL

from agent_reach.protocol.errors import AccessDenied
from agent_reach.server.config import Config
from agent_reach.server.settings import Identity, Role, hash_token, is_loopback

# Who may use a route: those with one of some roles, the other service, or all the world.
Audience = tuple[Role, ...] | Literal["service", "public"]

AGENT: Audience = ("agent",)
CALLER: Audience = ("caller", "operator")
OPERATOR: Audience = ("operator",)
ANY_IDENTITY: Audience = ("agent", "caller", "operator")

# Everyone, when no identities are configured.
ANYONE = Identity(
    id="anonymous", roles=("agent", "caller", "operator"), zones=("*",), allowed_targets=("*",)
)
_NOBODY = Identity(id="anonymous", roles=(), may_offer=(), may_use=())


async def admit(request: web.Request, audience: Audience, config: Config) -> Identity:
    if audience == "public":
        return _NOBODY
    if audience == "service":
        _check_service(request, config)
        return _NOBODY
    return check_role(await identify(request, config), audience)


async def identify(request: web.Request, config: Config) -> Identity:
    """Who is asking, even if they are switched off."""
    if config.current.agents:
        return await identity_of(bearer_token(request), config)
    _refuse_foreign(request)
    return ANYONE


async def identity_of(token: str, config: Config) -> Identity:
    settings = config.current
    identity = settings.identities_by_token_hash.get(hash_token(token))
    if identity is None and token.count(".") == 2 and (verifier := config.verifier):
        identity = settings.identities.get(await verifier.subject_of(token))
    if identity is None:
        detail = "send a known token as `Authorization: Bearer <token>`"
        raise AccessDenied("unauthenticated", detail, status=401)
    return identity


def check_role(identity: Identity, audience: tuple[Role, ...]) -> Identity:
    if not identity.enabled:
        raise AccessDenied("identity_disabled", f"the identity {identity.id} is switched off")
    if set(audience).isdisjoint(identity.roles):
        detail = f"this needs the role {' or '.join(audience)}, which {identity.id} lacks"
        raise AccessDenied("role_required", detail)
    return identity


def check_acts_as(identity: Identity, agent_id: str) -> None:
    if identity is not ANYONE and identity.id != agent_id:
        raise AccessDenied("not_your_agent", f"{identity.id} may not act as {agent_id}")


def bearer_token(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _check_service(request: web.Request, config: Config) -> None:
    settings, given = config.current, hash_token(bearer_token(request))
    if not settings.agents:
        _refuse_foreign(request)
        if not settings.service_token:
            return
    if not config.service_token or not hmac.compare_digest(given, hash_token(config.service_token)):
        status = 403 if given in settings.identities_by_token_hash else 401
        detail = "this route is for routers, and needs the service_token"
        raise AccessDenied("service_only", detail, status=status)


def _refuse_foreign(request: web.Request) -> None:
    """An open service trusts this machine, but not the web pages open in its browser."""
    host = request.headers.get("Host", "localhost")
    if not _names_this_machine(host):
        detail = "with no identities configured, the Host header must name loopback"
        raise AccessDenied("foreign_host", detail)
    origin = request.headers.get("Origin")
    if origin is not None and origin.lower() != f"{request.scheme}://{host.lower()}":
        detail = "with no identities configured, requests from other origins are refused"
        raise AccessDenied("foreign_origin", detail)


@lru_cache(maxsize=64)
def _names_this_machine(host: str) -> bool:
    try:
        return is_loopback(URL(f"http://{host}").host or "")
    except ValueError:
        return False
