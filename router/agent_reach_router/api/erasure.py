"""Asking for an erasure, and following it."""

from agent_reach.protocol.erasure import Erasure, ErasureRequest
from agent_reach.protocol.errors import AccessDenied, Conflict, invalid_field
from agent_reach_hosting.access import CALLER
from agent_reach_hosting.exchange import Exchange, Query, Wait
from agent_reach_hosting.routes import Reply, Route
from agent_reach_hosting.settings import Settings
from agent_reach_router.api.tasks import visible_task
from agent_reach_router.erasure import table
from agent_reach_router.erasure.eraser import Eraser, unknown
from agent_reach_router.tasks.engine import Engine


class EraseQuery(Query):
    wait: Wait = 30  # an undoing may wait for a person, so not for ever


class ErasureQuery(Query):
    wait: Wait = 0


class ErasureApi:
    def __init__(self, engine: Engine, eraser: Eraser) -> None:
        self._engine = engine
        self._eraser = eraser

    def routes(self) -> list[Route]:
        waits = 200, 202
        return [
            Route("DELETE", "/v1/tasks/{id}", CALLER, self.erase_tree, "Erase a tree", waits),
            Route("POST", "/v1/erasures", CALLER, self.erase_user, "Erase an end user", waits),
            Route("GET", "/v1/erasures/{id}", CALLER, self.read, "Read an erasure, or wait for it"),
        ]

    async def erase_tree(self, exchange: Exchange, query: EraseQuery) -> Reply[Erasure]:
        """A sub-task's id is refused: its sender may not mean to lose all that is around it."""
        task = await visible_task(self._engine, exchange)
        root_id = task.record.root_task_id
        if task.record.parent_task_id and await self._engine.store.outline(root_id):
            detail = f"a sub-task is erased with its tree; erase the task {root_id}"
            raise Conflict("is_subtask", detail)
        return await self._outcome(await self._eraser.erase_tree(task, exchange.actor), query)

    async def erase_user(
        self, exchange: Exchange, query: EraseQuery, body: ErasureRequest
    ) -> Reply[Erasure]:
        identity, whose = exchange.identity, body.identity_id
        if "operator" not in identity.roles and whose not in (None, identity.id):
            raise AccessDenied("role_required", "only an operator erases another's end user")
        if whose is None and "operator" in identity.roles and exchange.settings.agents:
            raise invalid_field("/identity_id", "an operator must say whose end user this is")
        if whose is not None and whose != identity.id:
            await self._check_known(whose, exchange.settings)
        erasure_id = await self._eraser.erase_end_user(
            whose or identity.id, body.on_behalf_of, exchange.actor
        )
        return await self._outcome(erasure_id, query)

    async def read(self, exchange: Exchange, query: ErasureQuery) -> Erasure:
        erasure, identity = await self._eraser.wait(exchange.path("id"), 0), exchange.identity
        if "operator" not in identity.roles and erasure.identity_id != identity.id:
            raise unknown(erasure.erasure_id)
        return await self._eraser.wait(erasure.erasure_id, query.wait)

    async def _check_known(self, identity_id: str, settings: Settings) -> None:
        """A mistyped one would be reported as erased. One that has been removed may have work."""
        if any(each.id == identity_id for each in settings.agents):
            return
        if not await self._engine.store.journal.read(table.is_on_record(identity_id)):
            detail = f"no identity {identity_id!r} is configured or on record"
            raise invalid_field("/identity_id", detail, "unknown_identity")

    async def _outcome(self, erasure_id: str, query: EraseQuery) -> Reply[Erasure]:
        erasure = await self._eraser.wait(erasure_id, query.wait)
        return Reply(erasure, 200 if erasure.finished_at else 202)
