"""What server.yaml says of matching intents, and of policies."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta

from agent_reach.protocol.names import Name, Seconds
from agent_reach_hosting.settings.sections import (
    MAYBE_PATH,
    BadValue,
    Secret,
    Section,
    check_tokens,
    check_urls,
)
from agent_reach_hosting.settings.targets import Target

Fraction = Annotated[float, Meta(ge=0, le=1)]

BUILT_IN_POLICIES = ("health", "cheapest")


class LlmSettings(Section, frozen=True, dict=True):
    model: str
    target: Name | None = None
    base_url: str | None = None  # with `api_key`, a target that nothing else uses
    api_key: Secret | None = None
    timeout_sec: Seconds = 5

    def __post_init__(self) -> None:
        if (self.target is None) == (self.base_url is None):
            raise ValueError("needs either a target or a base_url")
        if self.target and self.api_key:
            raise BadValue("api_key", "goes with base_url; a target has its own secret")
        check_urls("base_url", *filter(None, [self.base_url]))
        check_tokens("api_key", self.api_key or "")
        _ = self.own_target

    @cached_property
    def own_target(self) -> Target | None:
        if self.base_url is None:
            return None
        return Target("router.intent.llm", self.base_url, self.api_key, api="openai")


class IntentSettings(Section, frozen=True):
    matcher: Literal["lexical", "embedding", "none"] = "lexical"
    model: Annotated[str, MAYBE_PATH] = "Xenova/all-MiniLM-L6-v2"
    threshold: Fraction | None = None  # None means the matcher's own
    llm: LlmSettings | None = None

    def __post_init__(self) -> None:
        if self.llm and self.matcher == "none":
            raise BadValue("llm", "chooses among a matcher's best, so matcher cannot be none")


def check_policies(policies: Mapping[str, str]) -> None:
    """Only the router imports them, so a registry elsewhere can share the file."""
    for name, reference in policies.items():
        if name in BUILT_IN_POLICIES:
            raise BadValue(f"policies.{name}", "is built in; choose another name")
        if not re.fullmatch(r"[\w.]+:[\w.]+", reference):
            detail = f"expected module:function, such as my_policies:nearest, not {reference!r}"
            raise BadValue(f"policies.{name}", detail)
