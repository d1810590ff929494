"""Starting a task's retry, for one request or for a bulk job."""

import time
from functools import partial

from msgspec.structs import replace

from agent_reach.protocol.tasks import Retry, TaskRecord
from agent_reach_hosting.settings import Identity
from agent_reach_router.flows import decisions as runs
from agent_reach_router.journal.records import TASKS, Precondition
from agent_reach_router.tasks import requests, retries
from agent_reach_router.tasks.engine import Engine
from agent_reach_router.tasks.stored_task import StoredTask


async def start_retry(
    engine: Engine, old: StoredTask, body: Retry, identity: Identity, actor: str
) -> tuple[TaskRecord, bool]:
    """Also says whether the retry is new. Raises AlreadyExists if another retry was quicker."""
    store, now = engine.store, time.time()
    retries.check_may_retry(old, identity)
    request, who = replace(old.record.request, task_id=body.task_id), old.record.identity_id

    def new_task() -> StoredTask:
        task = requests.new_task(request, who, old.traceparent, store.config.current, now)
        task.record.retry_of = old.id
        return task

    if known := await store.find(body.task_id):
        repeat = new_task().record
        repeat.request.budget = body.budget or known.record.request.budget
        requests.check_repeat(known.record, repeat)
        return known.record, False
    chain = await store.with_retries(old)
    runs.check_not_retried(old)
    last, task = retries.goes_on_from(chain, again=body.again), new_task()
    task.add_event("retry_requested", {"by": actor}, now)
    engine.driver_of(last).carry_over(last, task, now)
    task.record.retry_of = old.id
    task.execution.budget = body.budget or last.execution.budget
    task.record.request = replace(task.record.request, budget=task.execution.budget)
    task.execution.steps_since = task.id if body.fresh else task.execution.steps_since
    if "operator" in identity.roles:  # else a person's own routing does not hold
        task.execution.acting_id = last.execution.acting_id
    if last is chain[-1]:  # else the link stays on the retry that is open or has succeeded
        subjects = [TASKS.subject(each.id) for each in (old, last)]
        task.precondition = Precondition(partial(retries.link, [old, last], task.id), subjects)
    return await engine.start(task), True
