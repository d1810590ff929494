"""The `targets` of server.yaml: outside systems, and the rules for calling them."""

import base64
import re
import ssl
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema_rs
from msgspec import UNSET, Meta, field
from msgspec.structs import force_setattr
from yarl import URL

from agent_reach.protocol.names import Name
from agent_reach.protocol.usage import Money
from agent_reach_hosting.schemas import Schema, field_error, shorten
from agent_reach_hosting.settings import credentials
from agent_reach_hosting.settings.approvals import Approval
from agent_reach_hosting.settings.sections import (
    BadValue,
    FilePath,
    Positive,
    Secret,
    Section,
    check_tokens,
    check_urls,
)

REDACTED = "[redacted]"  # stands for what a target's `redact` names

Milliseconds = Annotated[int, Meta(ge=1, le=86_400_000)]
MillisecondsOrZero = Annotated[int, Meta(ge=0, le=86_400_000)]

ModelApi = Literal["openai", "anthropic"]

PLACEHOLDER = re.compile(r"\{([^{}/]+)\}")

_UNITS_SEC = {
    "second": 1,
    "sec": 1,
    "s": 1,
    "minute": 60,
    "min": 60,
    "hour": 3600,
    "h": 3600,
    "day": 86400,
}
_MAX_REQUEST_BYTES = 64 * 2**20
_ONLY_FOR_MODELS = "models", "prices", "zones", "record_prompts"
_NOT_FOR_MODELS = "actions", "fallback", "dedupe_window_ms"
_HEADERS_OF_OURS = {"content-length", "transfer-encoding", "idempotency-key"}
# Narrow, because an action's query also holds the likes of `sort_key=created_at`.
_CREDENTIAL_OF_AN_ACTION = re.compile("^key$|api.?key|token|secret|password|signature", re.I)


class _Default(int):
    """One that is higher for a target with `api`."""

    for_models: int

    def __new__(cls, usual: int, *, for_models: int) -> "_Default":
        default = super().__new__(cls, usual)
        default.for_models = for_models
        return default


class Rate(NamedTuple):
    calls: int
    window_sec: int


@lru_cache(maxsize=1024)
def parse_rate(text: str) -> Rate:
    calls, _, unit = (part.strip().lower() for part in text.partition("/"))
    window_sec = _UNITS_SEC.get(unit) or _UNITS_SEC.get(unit.removesuffix("s"))
    if not calls.isdecimal() or not 0 < int(calls) <= 10**9 or window_sec is None:
        detail = f"expected calls per second, minute, hour or day, such as 10/second, not {text!r}"
        raise BadValue("rate_limit", detail)
    return Rate(int(calls), window_sec)


def compile_schema(key: str, document: Any) -> Schema | None:
    if not isinstance(document, dict | bool | None):
        raise BadValue(key, "expected a JSON Schema")
    try:
        return None if document is None else Schema(document)
    except jsonschema_rs.ValidationError as error:
        raise BadValue(key, str(field_error(error))) from None
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise BadValue(key, shorten(str(error))) from None


class Retry(Section, frozen=True):
    max_attempts: Annotated[int, Meta(ge=1, le=100)] = 3
    backoff_ms: MillisecondsOrZero = 300
    # The user's promise that a reply with one of these means that nothing was done.
    statuses: tuple[Annotated[int, Meta(ge=400, le=599)], ...] = ()
    max_elapsed_ms: Milliseconds = 60_000


class Breaker(Section, frozen=True):
    failures: Positive = 5
    cooldown_ms: Milliseconds = 30_000


class Action(Section, frozen=True, dict=True):
    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"] = "POST"
    path: str = ""
    params_schema: Any = None
    idempotent: bool = False
    read_only: bool = False
    approval_required: bool = False
    approval: Approval | None = None
    on_possible_repeat: Literal["hold", "send"] = "hold"

    def __post_init__(self) -> None:
        path, _, query = self.path.partition("?")
        fixed = PLACEHOLDER.sub("x", path)
        if "://" in path or "#" in self.path or {".", ".."} & set(fixed.split("/")):
            raise BadValue("path", "must stay below the base_url: no host, dot segment or #")
        if {"{", "}"} & set(fixed + query):
            raise BadValue("path", "a {name} must be closed, and stand before any ?")
        _ = self.schema

    @cached_property
    def schema(self) -> Schema | None:
        return compile_schema("params_schema", self.params_schema)

    @property
    def is_read(self) -> bool:
        return self.read_only or self.method == "GET"


class Price(Section, frozen=True):
    """Of a million tokens. Those that are read from a cache, or written to one, may differ."""

    input: Money
    output: Money = 0
    cached: Money | None = None
    cache_write: Money | None = None


class Target(Section, frozen=True, dict=True):
    id: Name
    base_url: str
    secret: Secret | None = None
    headers: dict[str, Secret] = {}
    connect_timeout_ms: Milliseconds = 5000
    timeout_ms: Milliseconds = _Default(30_000, for_models=600_000)
    retry: Retry = field(default_factory=Retry)
    max_connections: Positive = _Default(100, for_models=1000)
    max_queued: Annotated[int, Meta(ge=0, le=2**53)] = 1000
    queue_timeout_ms: Milliseconds = 30_000
    max_reply_bytes: Positive = _Default(4 * 2**20, for_models=64 * 2**20)
    ca_file: FilePath | None = None
    proxy: Secret | None = None
    rate_limit: str | None = None
    breaker: Breaker | None = None
    dedupe_window_ms: MillisecondsOrZero = 0
    idempotent: bool = False
    quote_idempotency_key: bool = False
    fallback: Name | None = None
    default_result: Any = UNSET
    redact: tuple[str, ...] = ()
    enabled: bool = True
    actions: dict[Name, Action] | None = None
    api: ModelApi | None = None
    models: tuple[str, ...] | None = None
    prices: dict[str, Price] = {}
    zones: tuple[Name, ...] = ()
    record_prompts: bool = False
    max_request_bytes: Positive = _MAX_REQUEST_BYTES

    def __post_init__(self) -> None:
        self._check_kind()
        if ":" in self.id:
            raise BadValue("id", "may not hold a colon, which in allowed_targets starts an action")
        check_urls("base_url", self.base_url)
        if self.url.user or self.url.password:
            raise BadValue("base_url", "may not hold credentials; use secret or headers")
        check_urls("proxy", *filter(None, [self.proxy]))
        check_tokens("secret", self.secret or "")
        for name, value in self.headers.items():
            credentials.check_header(name, value, bool(self.secret))
            if name.lower() in _HEADERS_OF_OURS:
                raise BadValue(f"headers.{name}", "is set by the gateway")
        if self.rate_limit:
            parse_rate(self.rate_limit)
        try:
            _ = self.tls
        except OSError as error:
            raise BadValue("ca_file", f"cannot be loaded: {error.strerror}") from None

    def _check_kind(self) -> None:
        for key in _NOT_FOR_MODELS if self.api else _ONLY_FOR_MODELS:
            if getattr(self, key):
                raise BadValue(key, f"is {'not' if self.api else 'only'} for a target with `api`")
        if self.api and self.default_result is not UNSET:
            raise BadValue("default_result", "is not for a target with `api`")
        if not self.api and self.max_request_bytes != _MAX_REQUEST_BYTES:
            raise BadValue("max_request_bytes", "is only for a target with `api`")
        for key in ("timeout_ms", "max_connections", "max_reply_bytes"):
            if isinstance(value := getattr(self, key), _Default):
                force_setattr(self, key, value.for_models if self.api else int(value))

    def allows_model(self, model: str) -> bool:
        return self.models is None or any(fnmatchcase(model, each) for each in self.models)

    def price_of(self, model: str) -> Price | None:
        """Under its own name, or else the first pattern that it fits."""
        fitting = (self.prices[each] for each in self.prices if fnmatchcase(model, each))
        return self.prices.get(model) or next(fitting, None)

    @cached_property
    def url(self) -> URL:
        return URL(self.base_url).with_fragment(None)

    @property
    def longest_request_sec(self) -> float:
        """Twice the timeout, for a target that reads our request slowly."""
        return (self.connect_timeout_ms + 2 * self.timeout_ms) / 1000

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        return ssl.create_default_context(cafile=self.ca_file) if self.ca_file else None

    @cached_property
    def secrets(self) -> list[str]:
        """What must not reach an agent, even if the target sends it back."""
        found = {self.secret or "", *credentials.in_query(self.url.raw_query_string)}
        found.update(credentials.in_pairs(self.headers.items()))
        is_webhook = not any(found) and self.actions is None
        found.update(credentials.in_path(self.url.raw_path, is_only_credential=is_webhook))
        for action in (self.actions or {}).values():
            path, _, query = action.path.partition("?")
            found.update(credentials.in_path(PLACEHOLDER.sub("/", path)))
            found.update(credentials.in_query(query, _CREDENTIAL_OF_AN_ACTION))
        if self.proxy and (proxy := URL(self.proxy)).password:
            login = f"{proxy.user or ''}:{proxy.password}"
            found |= {proxy.password, base64.b64encode(login.encode()).decode()}
        return credentials.to_redact(found)


def check_fallback(key: str, target: Target, targets: Mapping[str, Target]) -> None:
    """A fallback must be able to stand in for each action."""
    seen, link = {target.id}, target
    while link.fallback is not None:
        if link.fallback not in targets:
            raise BadValue(key, f"there is no target {link.fallback}")
        if link.fallback in seen:
            raise BadValue(key, f"leads back to {link.fallback}")
        link = targets[link.fallback]
        seen.add(link.id)
        if link.api:
            raise BadValue(key, f"{link.id} serves models, and takes no calls")
        if link.actions is None:
            continue
        if target.actions is None:
            raise BadValue(key, f"{link.id} has actions, so {target.id} needs them too")
        for name in target.actions:
            if name not in link.actions:
                raise BadValue(key, f"{link.id} lacks the action {name}")
