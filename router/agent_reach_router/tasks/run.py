"""What the runs of tasks have in common, whether they drive a chain of hops or a flow."""

from abc import abstractmethod

from agent_reach_hosting.settings import Settings
from agent_reach_router.durable.store import retry_forever
from agent_reach_router.durable.supervisor import Run
from agent_reach_router.tasks.store import TaskStore
from agent_reach_router.tasks.stored_task import StoredTask, TaskRule


class TaskRun(Run[StoredTask]):
    def __init__(self, store: TaskStore, task: StoredTask, advance: TaskRule) -> None:
        super().__init__(store, task)
        self.is_woken = task.revision > 0  # it has yet to learn what the task waits for
        self._store = store
        self._advance = advance

    @abstractmethod
    async def admit(self) -> None:
        """Take a new task as far as its first commit."""

    async def refresh(self) -> None:
        self.is_woken = False
        self.stored = await retry_forever(self._store.refresh, self.stored)
        if self.stored.owner is None:  # the wake-up may have come just as it was let go
            self._store.has_due.set()

    async def commit(self, rule: TaskRule) -> None:
        """Unless the task has changed hands since the decision was made."""
        decided, epoch = self.stored, self.stored.execution.epoch

        def if_still_ours(task: StoredTask, settings: Settings, now: float) -> None:
            if task is decided or (task.owner, task.execution.epoch) == (self._router_id, epoch):
                rule(task, settings, now)
                self._advance(task, settings, now)

        self.stored = await self._store.change(decided, if_still_ours, forever=decided.revision > 0)
