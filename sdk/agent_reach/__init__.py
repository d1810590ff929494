"""Agent-Reach: agents register their skills, and callers submit a task and get its result.

These names, and `agent_reach.testing`, are the public interface. Everything else may change.
"""

from agent_reach.agent.hop import Hop, current_hop
from agent_reach.agent.outcomes import Fail, Handoff, Reject, RetryLater
from agent_reach.agent.runtime import AgentRuntime
from agent_reach.caller.blocking import Client
from agent_reach.caller.client import AsyncClient
from agent_reach.caller.discovery import Router
from agent_reach.protocol.calls import CallError, CallRecord
from agent_reach.protocol.errors import (
    AccessDenied,
    AgentReachError,
    Conflict,
    InvalidRequest,
    NotFound,
    Unavailable,
)
from agent_reach.protocol.files import File
from agent_reach.protocol.tasks import Candidate, Event, Task, TaskError, TaskRecord
from agent_reach.protocol.usage import Budget

__all__ = [
    "AccessDenied",
    "AgentReachError",
    "AgentRuntime",
    "AsyncClient",
    "Budget",
    "CallError",
    "CallRecord",
    "Candidate",
    "Client",
    "Conflict",
    "Event",
    "Fail",
    "File",
    "Handoff",
    "Hop",
    "InvalidRequest",
    "NotFound",
    "Reject",
    "RetryLater",
    "Router",
    "Task",
    "TaskError",
    "TaskRecord",
    "Unavailable",
    "current_hop",
]
