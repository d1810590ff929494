"""What server.yaml can say. Each section checks its own values against each other."""

import base64
import hashlib
import ipaddress
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, field
from yarl import URL

from agent_reach.protocol.names import YEAR_SEC, Name, Seconds

Role = Literal["agent", "caller", "operator"]
Positive = Annotated[int, Meta(ge=1, le=2**53)]
Weight = Annotated[float, Meta(ge=0, le=1)]
SecondsOrZero = Annotated[float, Meta(ge=0, le=YEAR_SEC)]
Days = Annotated[float, Meta(gt=0, le=36500)]
# Marks text that must not be left empty, and that no message may quote.
SECRET = Meta(extra={"secret": True})
Secret = Annotated[str, SECRET]


class BadValue(ValueError):
    """A section's complaint about one of its keys."""

    def __init__(self, key: str, detail: str) -> None:
        super().__init__(detail)
        self.key = key


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, listen: str) -> "Address":
        host, _, port = listen.strip().rpartition(":")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise BadValue("listen", f"expected host:port, such as 127.0.0.1:8700, not {listen!r}")
        return cls(host.strip("[]"), int(port))

    @property
    def url(self) -> str:
        """Where this machine reaches what listens here."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return str(URL.build(scheme="http", host=host, port=self.port))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def check_urls(key: str, *urls: str) -> None:
    for text in urls:
        url = URL(text)
        if url.scheme not in ("http", "https") or not url.host:
            raise BadValue(key, "expected a URL that starts with http:// or https://")


def _check_tokens(key: str, *tokens: str) -> None:
    if not all("!" <= letter <= "~" for token in tokens for letter in token):
        raise BadValue(key, "a token goes in an HTTP header, so it must be ASCII without spaces")


class Section(Struct, frozen=True, kw_only=True):
    pass


class HealthWeights(Section, frozen=True):
    success: Weight = 0.40
    load: Weight = 0.25
    speed: Weight = 0.20
    freshness: Weight = 0.15

    def __post_init__(self) -> None:
        total = self.success + self.load + self.speed + self.freshness
        if abs(total - 1) > 1e-6:
            raise ValueError(f"the four weights must add up to 1, not {total:g}")


class RegistrySettings(Section, frozen=True):
    listen: str = "127.0.0.1:8700"
    ttl_sec: Seconds = 90
    region: Name = "default"
    health_weights: HealthWeights = field(default_factory=HealthWeights)

    def __post_init__(self) -> None:
        Address.parse(self.listen)


class RetentionDays(Section, frozen=True):
    tasks: Days = 30


class RouterSettings(Section, frozen=True):
    listen: str = "127.0.0.1:8701"
    registry_urls: tuple[str, ...] = ()
    journal: Literal["sqlite"] = "sqlite"
    lease_sec: Seconds = 5
    task_timeout_sec: Seconds = 300
    route_timeout_grace: SecondsOrZero = 3
    hold_timeout_sec: Seconds = 86400
    stop_timeout_sec: SecondsOrZero = 10
    max_attempts: Positive = 3
    max_rejections: Positive = 2
    max_hops: Positive = 32
    max_delegation_depth: Positive = 8
    retention_days: RetentionDays = field(default_factory=RetentionDays)

    def __post_init__(self) -> None:
        Address.parse(self.listen)
        check_urls("registry_urls", *self.registry_urls)


class Limits(Section, frozen=True):
    max_body_bytes: Positive = 4 * 1024 * 1024
    # The schema validator and the encoders recurse, and give out not far past this ceiling.
    max_nesting: Annotated[int, Meta(ge=8, le=240)] = 128
    max_skills: Positive = 1000
    max_instances: Positive = 100_000
    max_context_bytes: Positive = 256 * 1024
    max_queued_tasks: Positive = 10_000
    max_events: Positive = 10_000


class Identity(Section, frozen=True):
    id: Name
    token: Secret | None = None
    tokens: tuple[Secret, ...] = ()
    token_sha256: Annotated[str, Meta(pattern="^[0-9a-fA-F]{64}$")] | None = None
    roles: tuple[Role, ...] = ("agent", "caller")
    may_offer: tuple[str, ...] = ("*",)
    may_use: tuple[str, ...] = ("*",)
    zones: tuple[str, ...] = ()
    enabled: bool = True

    def __post_init__(self) -> None:
        _check_tokens("token", self.token or "")
        _check_tokens("tokens", *self.tokens)
        if hash_token("") in self.token_hashes:
            raise BadValue("token_sha256", "is the hash of an empty token")

    @property
    def token_hashes(self) -> set[str]:
        hashes = {hash_token(token) for token in (self.token, *self.tokens) if token}
        return hashes | {self.token_sha256.lower()} if self.token_sha256 else hashes


def allows(names: tuple[str, ...], name: str) -> bool:
    return "*" in names or name in names


class Webhook(Section, frozen=True):
    url: str
    secret: Secret
    events: tuple[Literal["held", "finished"], ...] = ("held", "finished")

    def __post_init__(self) -> None:
        check_urls("url", self.url)
        try:
            _ = self.key
        except ValueError:
            raise BadValue("secret", "what follows whsec_ must be base64") from None

    @property
    def key(self) -> bytes:
        if self.secret.startswith("whsec_"):
            text = self.secret.removeprefix("whsec_").rstrip("=")
            return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
        return self.secret.encode()


class Settings(Section, frozen=True, dict=True):
    version: Literal[1] = 1
    data_dir: str = ".agent-reach"
    service_token: Secret | None = None
    registry: RegistrySettings = field(default_factory=RegistrySettings)
    router: RouterSettings = field(default_factory=RouterSettings)
    limits: Limits = field(default_factory=Limits)
    agents: tuple[Identity, ...] = ()
    webhooks: tuple[Webhook, ...] = ()

    def __post_init__(self) -> None:
        _check_tokens("service_token", self.service_token or "")
        _check_unique("agents", "id", [identity.id for identity in self.agents])
        _check_unique("webhooks", "url", [webhook.url for webhook in self.webhooks])
        holders = {hash_token(self.service_token): "service_token"} if self.service_token else {}
        for index, identity in enumerate(self.agents):
            if not identity.token_hashes:
                raise BadValue(f"agents[{index}]", "needs token, tokens or token_sha256")
            for token_hash in identity.token_hashes:
                if token_hash in holders:
                    raise BadValue(
                        f"agents[{index}]", f"has the same token as {holders[token_hash]}"
                    )
                holders[token_hash] = identity.id

    @cached_property
    def identities(self) -> dict[str, Identity]:
        return {identity.id: identity for identity in self.agents}

    @cached_property
    def identities_by_token_hash(self) -> dict[str, Identity]:
        return {each: identity for identity in self.agents for each in identity.token_hashes}


def _check_unique(section: str, key: str, values: list[str]) -> None:
    first: dict[str, int] = {}
    for index, value in enumerate(values):
        if first.setdefault(value, index) != index:
            raise BadValue(
                f"{section}[{index}]", f"has the same {key} as {section}[{first[value]}]"
            )


class Config:
    """The settings in force. Read `current` once per request: it never changes in place."""

    def __init__(self, settings: Settings) -> None:
        self.current = settings
