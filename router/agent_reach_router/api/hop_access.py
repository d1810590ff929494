"""A hop's token as the only credential, for clients that can send nothing but a key."""

from aiohttp import web
from msgspec.structs import replace

from agent_reach.protocol.errors import AccessDenied
from agent_reach_hosting import access
from agent_reach_hosting.origins import refuse_foreign
from agent_reach_hosting.settings import Identity, hash_token
from agent_reach_router.tasks import hop_tokens
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.stored_task import StoredTask

# On a request that has a hop's token: its task, in outline.
HOP = web.RequestKey("hop", StoredTask)

_MAX_RECENT = 1024


class RecentHops:
    """Spares a hop's later requests a read. Its attempt may have ended since.

    So this is only for requests that do nothing before a commit that the attempt must pass.
    """

    def __init__(self) -> None:
        self._by_token: dict[str, StoredTask] = {}

    def take(self, token: str) -> StoredTask | None:
        return self._by_token.pop(token, None)

    def put(self, token: str, task: StoredTask) -> None:
        self._by_token[token] = task
        if len(self._by_token) > _MAX_RECENT:
            del self._by_token[next(iter(self._by_token))]


async def admit(
    tasks: TaskStore, request: web.Request, token: str = "", recent: RecentHops | None = None
) -> Identity:
    """Takes an identity's own token too. A hop's stands for its agent, in no other role."""
    settings, token = tasks.config.current, token or access.bearer_token(request)
    if not hop_tokens.is_one(token) or hash_token(token) in settings.identities_by_token_hash:
        identity = await access.identify(request, tasks.config, token)
        return access.check_role(identity, access.ANY_ROLE)
    refuse_foreign(request, settings)
    task = (recent and recent.take(token)) or await tasks.outline(hop_tokens.task_id_of(token))
    if task is None or not task.has_attempt(token):
        raise AccessDenied("attempt_over", "this hop's attempt is over", status=401)
    if recent:
        recent.put(token, task)
    agent_id = task.record.attempts[-1].agent_id
    unknown = Identity(id=agent_id, enabled=False) if settings.agents else access.ANYONE
    agent = access.check_role(settings.identities.get(agent_id, unknown), ("agent",))
    request[HOP] = task
    return replace(agent, id=agent_id, roles=("agent",))
