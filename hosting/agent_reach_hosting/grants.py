"""What a request was let in on, and ending the request when that no longer holds.

Nothing is polled: open requests are looked at when the settings or an issuer's keys change, and a
JWT has a timer. What ends is the connection. A handler that may be committing something runs on,
as it does when its client leaves, so a task or a call that was accepted is never cut short.
"""

import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple

from aiohttp import web

from agent_reach.protocol.errors import AccessDenied
from agent_reach_hosting import log, problems
from agent_reach_hosting.claims import identities_of
from agent_reach_hosting.config import Config
from agent_reach_hosting.jwts import VerifiedJwt
from agent_reach_hosting.settings import Identity, Settings

_MAX_SUBJECT_CHARS = 255  # as OpenID Connect allows


class Grant(NamedTuple):
    identity: Identity
    # One of these two, or neither if the service is open.
    token_hash: str | None = None
    jwt: VerifiedJwt | None = None

    @property
    def actor(self) -> str:
        """Under whom a decision is recorded. Many people's JWTs may stand for one identity."""
        subject = str(self.jwt.claims["sub"]) if self.jwt else ""
        return subject.encode(errors="replace").decode()[:_MAX_SUBJECT_CHARS] or self.identity.id

    def approver_ids(self, settings: Settings) -> list[str]:
        """Someone in two groups gets the holds of both."""
        every = identities_of(self.jwt.claims, settings) if self.jwt else [self.identity]
        return [each.id for each in every if each.enabled and "approver" in each.roles]


GRANT = web.RequestKey("grant", Grant)
# On a request that the service has hung up on. Its client has not asked for anything to stop.
REVOKED = web.RequestKey("revoked", bool)


def attach(request: web.Request, grant: Grant) -> None:
    request[GRANT] = grant
    if grant.jwt and (handler := asyncio.current_task()):
        expired = AccessDenied("unauthenticated", "the JWT has expired", status=401)
        left_sec = grant.jwt.refused_at - time.time()
        timer = handler.get_loop().call_later(left_sec, _end, request, grant, expired)
        handler.add_done_callback(lambda _: timer.cancel())  # aiohttp makes a task for each request


def end_revoked(requests: Iterable[web.Request], config: Config) -> None:
    for request in requests:
        if (grant := request.get(GRANT)) and (refusal := _refusal(grant, config)):
            _end(request, grant, refusal)


def switched_off(identity: Identity) -> AccessDenied:
    return AccessDenied("identity_disabled", f"the identity {identity.id} is switched off")


def _refusal(grant: Grant, config: Config) -> AccessDenied | None:
    """Any role may be why a request sees what it sees, as `operator` is for others' tasks."""
    before, now = grant.identity, _present_identity(grant, config)
    if now is None or now.id != before.id:
        return AccessDenied("unauthenticated", "the token has been revoked", status=401)
    if before.enabled and not now.enabled:
        return switched_off(now)
    if lost := [role for role in before.roles if role not in now.roles]:
        return AccessDenied("role_required", f"{now.id} has lost the role {lost[0]}")
    return None


def _present_identity(grant: Grant, config: Config) -> Identity | None:
    settings = config.current
    if grant.token_hash:
        return settings.identities_by_token_hash.get(grant.token_hash)
    if grant.jwt:
        is_trusted = config.verifier and config.verifier.still_trusts(grant.jwt)
        return next(iter(identities_of(grant.jwt.claims, settings)), None) if is_trusted else None
    return None if settings.agents else grant.identity


def _end(request: web.Request, grant: Grant, refusal: AccessDenied) -> None:
    """Only a read is refused in words. To anything else, a 401 would say that nothing was done."""
    if (transport := request.transport) is None or transport.is_closing():
        return
    request[REVOKED] = True
    path = request.rel_url.raw_path
    log.info("request_ended", identity_id=grant.identity.id, code=refusal.code, path=path)
    if request.method == "GET" and not request.writer.output_size:
        transport.write(problems.on_the_wire(refusal))
        transport.close()
    else:
        transport.abort()
    if request.method == "GET":
        request.task.cancel()
