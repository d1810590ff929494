"""The context of a task: the fields that have a meaning."""

from typing import Any

from msgspec import Struct, field

from agent_reach.protocol import codec

Context = dict[str, Any]

DEFAULT_MAX_CONTEXT_BYTES = 256 * 1024


class _Collected(Struct):
    key_facts: list[Any] = []
    source_links: list[Any] = []
    user_preferences: list[Any] = []
    already_done: list[Any] = []
    blockers: list[Any] = []


class ContextShape(Struct):
    """Other fields may be added freely."""

    goal: str | None = None
    current_state: str | None = None
    next_expected_steps: list[Any] = []
    constraints: dict[str, Any] = {}
    collected: _Collected = field(default_factory=_Collected)
    approval_required: bool = False


def check_context(context: Context) -> None:
    codec.convert(context, ContextShape, under="/context")
