"""A hop's token as the only credential, for clients that can send nothing but a key."""

from aiohttp import web

from agent_reach.protocol.errors import AccessDenied
from agent_reach_hosting import access
from agent_reach_hosting.config import Config
from agent_reach_hosting.origins import refuse_foreign
from agent_reach_hosting.settings import Identity, hash_token
from agent_reach_router.tasks import hop_tokens
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.stored_task import StoredTask


async def identify(
    request: web.Request, token: str, tasks: TaskStore, config: Config
) -> tuple[Identity, StoredTask | None]:
    """Who is asking and, if the token is a hop's, its task in outline."""
    settings = config.current
    if not hop_tokens.is_one(token) or hash_token(token) in settings.identities_by_token_hash:
        identity = await access.identify(request, config, token)
        return access.check_role(identity, access.ANY_ROLE), None
    refuse_foreign(request, settings)
    task = await tasks.outline(hop_tokens.task_id_of(token))
    if task is None or not task.has_attempt(token):
        raise AccessDenied("attempt_over", "this hop's attempt is over", status=401)
    if not settings.agents:
        return access.ANYONE, task
    agent_id = task.record.attempts[-1].agent_id
    agent = settings.identities.get(agent_id) or Identity(id=agent_id, enabled=False)
    return access.check_role(agent, ("agent",)), task
