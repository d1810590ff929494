"""The answer to "is anything wrong?"."""

from typing import Literal

from msgspec import Struct

from agent_reach_hosting.protocol.overview import Minute


class Cause(Struct):
    subject: str  # an agent, skill, target, task, call or identity
    detail: str
    page: str  # relative to the registry's address


class Trouble(Struct):
    kind: str
    count: int
    summary: str
    page: str
    causes: list[Cause] = []  # the first few


class Status(Struct):
    state: Literal["well", "trouble", "unknown"]
    troubles: list[Trouble]  # those of agents first
    unknown: list[str]  # why there may be more
    minutes: list[Minute]  # the last hour, the oldest first; none if no router answers
