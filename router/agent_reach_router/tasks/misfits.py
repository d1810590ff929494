"""A hop that has fitted an agent, whose live version refuses its payload.

The old version may only be restarting, so the hop waits as for any agent that is away. But it is
work that was accepted, and perhaps approved, so when that wait ends it goes to a person.
"""

from agent_reach.protocol.tasks import Reason
from agent_reach_hosting.settings import Settings
from agent_reach_router.placement.explain import explain
from agent_reach_router.placement.fleet import Fleet
from agent_reach_router.tasks import outcomes, routing
from agent_reach_router.tasks.stored_task import StoredTask


def find(task: StoredTask, fleet: Fleet, settings: Settings, now: float) -> list[Reason]:
    """For a hop that no live skill fits. `now` is monotonic."""
    record, execution = task.record, task.execution
    has_fitted = execution.has_fitted or execution.rerouted_hop == execution.hop
    if not has_fitted or any(each.status == "rejected" for each in task.round[-1:]):
        return []
    own = {each.agent_id for each in record.attempts if each.hop == execution.hop}
    if record.waiting_for and record.waiting_for.agent_id:
        own.add(record.waiting_for.agent_id)
    reasons = explain(fleet, routing.placement_requests(task, settings), now)
    return [each for each in reasons if each.code == "schema_mismatch" and each.agent_id in own]


def in_words(found: list[Reason]) -> str:
    return f"the schema of the live {found[0].agent_id} refuses the payload: {found[0].detail}"


def ask_person(found: list[Reason], task: StoredTask, settings: Settings, now: float) -> None:
    """The wait may have used up the default deadline, and the hop has yet to be run."""
    if not task.is_firm:
        spent_sec = settings.router.task_timeout_sec - task.remaining_sec(now)
        task.execution.deadline += max(spent_sec, 0)
    task.record.reasons = found
    outcomes.ask_person(in_words(found), task, settings, now)
