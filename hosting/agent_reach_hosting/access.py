"""Who is asking, and whether they may."""

import hmac
from typing import Literal

from aiohttp import web

from agent_reach.protocol.errors import AccessDenied
from agent_reach_hosting import grants
from agent_reach_hosting.claims import identities_of
from agent_reach_hosting.config import Config
from agent_reach_hosting.grants import Grant
from agent_reach_hosting.origins import refuse_foreign
from agent_reach_hosting.settings import Identity, Role, hash_token

# Who may use a route: those with one of some roles, the other service, or all the world.
Audience = tuple[Role, ...] | Literal["service", "public"]

AGENT: Audience = ("agent",)
CALLER: Audience = ("caller", "operator")
OPERATOR: Audience = ("operator",)
APPROVER: tuple[Role, ...] = ("operator", "approver")
# An approver is not among these: that role opens only the routes that name it.
ANY_ROLE: tuple[Role, ...] = ("agent", "caller", "operator")
ANY_IDENTITY: Audience = ANY_ROLE

# Everyone, when no identities are configured.
ANYONE = Identity(
    id="anonymous", roles=("agent", "caller", "operator"), zones=("*",), allowed_targets=("*",)
)
_NOBODY = Identity(id="anonymous", roles=(), may_offer=(), may_use=())
_OPEN = Grant(ANYONE)


async def admit(request: web.Request, audience: Audience, config: Config) -> Identity:
    if audience == "public":
        return _NOBODY
    if audience == "service":
        _check_service(request, config)
        return _NOBODY
    return check_role(await identify(request, config), audience)


async def identify(request: web.Request, config: Config, token: str = "") -> Identity:
    """Who is asking, even if they are switched off. The request ends if they lose their access."""
    settings = config.current
    refuse_foreign(request, settings)
    grant = await grant_for(token or bearer_token(request), config) if settings.agents else _OPEN
    grants.attach(request, grant)
    return grant.identity


async def grant_for(token: str, config: Config) -> Grant:
    token_hash = hash_token(token)
    if identity := config.current.identities_by_token_hash.get(token_hash):
        return Grant(identity, token_hash)
    if token.count(".") == 2 and (verifier := config.verifier):
        jwt = await verifier.verify(token)
        if verifier is not config.verifier:  # a reload came while the issuer's keys were fetched
            return await grant_for(token, config)
        if identities := identities_of(jwt.claims, config.current):
            return Grant(identities[0], jwt=jwt)
    detail = "send a known token as `Authorization: Bearer <token>`"
    raise AccessDenied("unauthenticated", detail, status=401)


def check_role(identity: Identity, audience: tuple[Role, ...]) -> Identity:
    if not identity.enabled:
        raise grants.switched_off(identity)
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
    refuse_foreign(request, settings)
    if config.service_token and hmac.compare_digest(given, hash_token(config.service_token)):
        return
    if settings.agents or settings.service_token:
        status = 403 if given in settings.identities_by_token_hash else 401
        detail = "this route is for routers, and needs the service_token"
        raise AccessDenied("service_only", detail, status=status)
    grants.attach(request, _OPEN)
