"""What a router counts. A histogram's `_count` is also the counter of what it times."""

from agent_reach.protocol.tasks import FINAL
from agent_reach_hosting.metrics import Metrics, Series

ALL = Metrics()

tasks_accepted = ALL.counter("tasks_accepted", "Tasks committed for the first time")
task_seconds = Series(ALL.histogram("task_seconds", "Tasks, until their final state", ["state"]))
task_seconds.start_at_zero(*((state,) for state in FINAL))
attempt_seconds = Series(
    ALL.histogram("attempt_seconds", "Attempts at hops", ["skill_id", "status"])
)
takeovers = ALL.counter("takeovers", "Tasks taken over from another router")
call_seconds = Series(
    ALL.histogram("call_seconds", "Calls, until they end", ["target_id", "state"])
)
call_repeats = Series(ALL.counter("call_repeats", "Calls answered from the record", ["target_id"]))
_OF_A_MODEL = "gen_ai_request_model", "gen_ai_operation_name", "gen_ai_provider_name"
model_seconds = Series(
    ALL.standard_histogram(
        "gen_ai_client_operation_duration_seconds",
        "Requests to models",
        [*_OF_A_MODEL, "error_type"],
        [0.01 * 2**power for power in range(14)],
    )
)
model_tokens = Series(
    ALL.standard_histogram(
        "gen_ai_client_token_usage",
        "Their tokens",
        [*_OF_A_MODEL, "gen_ai_token_type"],
        [4**power for power in range(14)],
    )
)
model_cost = Series(ALL.counter("model_cost", "What they cost, where that is known", _OF_A_MODEL))
model_replays = Series(ALL.counter("model_replays", "Replies from the record", _OF_A_MODEL))
commit_seconds = ALL.histogram("journal_commit_seconds", "Group commits")
journal_writes = ALL.counter("journal_writes", "Writes in those commits")

tasks_in_flight = ALL.gauge("tasks_in_flight", "Tasks that this router drives")
tasks_queued = ALL.gauge("tasks_queued", "Those of them that wait for an agent")
tasks_waiting = Series(ALL.gauge("tasks_waiting", "The same, by why they wait", ["reason"]))
skills_failing = ALL.gauge("skills_failing", "Skills that are being probed", over_workers="livemax")
calls_in_flight = Series(ALL.gauge("calls_in_flight", "Calls sending or waiting", ["target_id"]))
breaker_open = Series(
    ALL.gauge("breaker_open", "1 while it is", ["target_id"], over_workers="livemax")
)
connected_instances = ALL.gauge("connected_instances", "That have dialled this router")
known_instances = ALL.gauge("known_instances", "In this router's snapshot", over_workers="livemin")
snapshot_age = ALL.gauge(
    "snapshot_age_seconds", "Since a registry last answered", over_workers="livemax"
)
journal_up = ALL.gauge("journal_up", "0 while writes fail", over_workers="livemin")
backlog = Series(
    ALL.gauge(
        "backlog",
        "What waits in the journal, for all routers together",
        ["kind"],
        over_workers="livemostrecent",
    )
)
