"""Which new tasks a router turns away while its queue is full."""

import contextlib

from agent_reach.protocol.errors import Unavailable
from agent_reach_hosting.settings import Settings
from agent_reach_router.placement.policies import PolicyFailed
from agent_reach_router.tasks import routing
from agent_reach_router.tasks.placer import Placer
from agent_reach_router.tasks.stored_task import StoredTask


def check_room(
    task: StoredTask, placer: Placer, settings: Settings, *, is_matching: bool = False
) -> None:
    """Only a new tree is turned away. Other tasks that wait for a match count as queued."""
    if task.revision or task.record.parent_task_id:
        return
    limit, others_matching = settings.limits.max_queued_tasks, placer.intents.waiting - is_matching
    if not placer.slots.has_room_for(task.record.identity_id, limit - others_matching):
        detail = f"this router's queue holds limits.max_queued_tasks ({limit}) tasks already"
        raise Unavailable("queue_full", detail, status=429)


def check_room_for_turn(task: StoredTask, placer: Placer, settings: Settings) -> None:
    """A turn is committed before it is placed, and after that it cannot be turned away."""
    try:
        check_room(task, placer, settings)
    except Unavailable:
        with contextlib.suppress(PolicyFailed):
            choice = placer.at_once(routing.placement_requests(task, settings))
            if isinstance(choice, tuple) and not choice[1].busy:
                return
        raise
