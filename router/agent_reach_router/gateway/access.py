"""Step 1, access: whether this identity may call this target, and how often."""

from agent_reach.protocol.errors import AccessDenied, NotFound, Unavailable
from agent_reach_hosting.settings import Identity, Settings, allows
from agent_reach_hosting.settings.targets import Target, parse_rate
from agent_reach_router.gateway.stored_call import StoredCall
from agent_reach_router.journal.quotas import OverQuota, Quota


def permit(identity: Identity, target_id: str, action: str | None, settings: Settings) -> Target:
    """Permission comes first, so that nobody learns which targets exist beyond their own."""
    _check_identity(identity, target_id, action)
    return enabled_target(target_id, settings)


def check_sender(call: StoredCall, settings: Settings) -> None:
    """Before each request, so that stopping a runaway agent also stops what it has queued."""
    if (sender_id := call.delivery.sender_id) and settings.agents:
        sender = settings.identities.get(sender_id) or Identity(id=sender_id, enabled=False)
        _check_identity(sender, call.record.target_id, call.record.action)


def _check_identity(identity: Identity, target_id: str, action: str | None) -> None:
    if not identity.enabled:
        raise Unavailable("switched_off", f"the identity {identity.id} is switched off")
    if not may_call(identity, target_id, action):
        what = f"{target_id}:{action}" if action else target_id
        raise AccessDenied(
            "target_not_allowed", f"{identity.id} may not call {what} (see allowed_targets)"
        )


def may_call(identity: Identity, target_id: str, action: str | None) -> bool:
    allowed = identity.allowed_targets
    return allows(allowed, target_id) or (action is not None and f"{target_id}:{action}" in allowed)


def enabled_target(target_id: str, settings: Settings) -> Target:
    target = settings.targets_by_id.get(target_id)
    if target is None:
        raise NotFound("unknown_target", f"there is no target {target_id!r}")
    if not target.enabled:
        raise Unavailable("switched_off", f"the target {target_id} is switched off")
    return target


def quotas(*holders: Identity | Target) -> list[Quota]:
    return [
        Quota(f"{type(holder).__name__.lower()} {holder.id}", *parse_rate(holder.rate_limit))
        for holder in holders
        if holder.rate_limit
    ]


def over_limit(over: OverQuota) -> Unavailable:
    key, calls, window_sec = over.quota
    detail = f"the {key} has reached its rate_limit of {calls} calls in {window_sec:g} seconds"
    return Unavailable("rate_limited", detail, status=429, retry_after_sec=over.retry_after_sec)
