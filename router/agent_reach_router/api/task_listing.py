"""A search of tasks. An operator finds all, and anyone else their own."""

from typing import Self

from agent_reach.protocol.errors import invalid_field
from agent_reach.protocol.search import TaskSearch
from agent_reach.protocol.tasks import TaskRecord
from agent_reach_hosting.settings import Identity
from agent_reach_router.api.listings import Listing, each_of
from agent_reach_router.journal import searchable, task_reads
from agent_reach_router.journal.pages import Position, Window
from agent_reach_router.journal.records import TASKS
from agent_reach_router.journal.task_reads import TaskFilter
from agent_reach_router.tasks.store import (
    TaskStore,
    agent_label,
    request_labels,
    schedule_label,
    tag_label,
    turn_label,
)


def may_read(identity: Identity, record: TaskRecord) -> bool:
    return "operator" in identity.roles or record.identity_id == identity.id


class TaskListing(Listing[TaskRecord]):
    table = TASKS

    def __init__(
        self, store: TaskStore, identity: Identity, search: TaskSearch, labels: list[str]
    ) -> None:
        super().__init__(search)
        self._store = store
        whose, also = search.identity_id or None, self._filters()
        if "operator" not in identity.roles:
            also += [] if whose in (None, identity.id) else [[]]
            whose = identity.id
        if search.root_task_id:
            also.append(task_reads.in_tree(search.root_task_id))
        states = each_of(search.state)
        self._where = TaskFilter(whose, states, search.parent_task_id, labels, also)

    @classmethod
    async def of(cls, store: TaskStore, identity: Identity, search: TaskSearch) -> Self:
        labels = [tag_label(tag) for tag in each_of(search.tag)]
        labels += [agent_label(search.agent_id)] if search.agent_id else []
        labels += [schedule_label(search.schedule_id)] if search.schedule_id else []
        labels += request_labels({}, search.on_behalf_of, search.session_id)
        for key, _, value in (each.partition(":") for each in each_of(search.label)):
            if not value:
                raise invalid_field("/label", "give each as key:value")
            labels += request_labels({key: value}, None, None)
        if search.session_of is not None:
            member = await store.outline(search.session_of)
            if member is None or not may_read(identity, member.record):
                raise store.not_found(search.session_of)
            if not member.record.request.session_id:
                raise invalid_field("/session_of", "that task is in no session")
            labels.append(turn_label(member.record))
        return cls(store, identity, search, labels)

    async def _read(
        self, window: Window, limit: int, *, whole: bool
    ) -> tuple[list[TaskRecord], Position | None]:
        script = self._store.page(self._where._replace(window=window), limit, whole=whole)
        return await self._store.journal.read(script)

    def id_of(self, record: TaskRecord) -> str:
        return record.task_id

    def _texts(self, record: TaskRecord) -> list[str]:
        return searchable.task_texts(record)

    def _failure(self, record: TaskRecord) -> searchable.Failure | None:
        """A task that has been retried is not left to mend. Its retry may be."""
        return None if record.retried_as else searchable.task_failure(record)
