"""What the gateway must know of OpenAI's and Anthropic's protocols. The rest is passed on."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from yarl import URL

from agent_reach.protocol import codec
from agent_reach.protocol.errors import AgentReachError, InvalidRequest, NotFound, invalid_field
from agent_reach.protocol.operations import Key
from agent_reach_hosting.settings.targets import ModelApi, Target

Endpoint = Literal["chat/completions", "responses", "embeddings", "messages", "models"]

_ENDPOINTS: dict[ModelApi, tuple[Endpoint, ...]] = {
    "openai": ("chat/completions", "responses", "embeddings", "models"),
    "anthropic": ("messages", "models"),
}
# Not `OpenAI-Project` and its like: whose account pays is the target's to say.
_REQUEST_HEADERS = "Accept", "User-Agent", "anthropic-version", "anthropic-beta", "OpenAI-Beta"
_REPLY_HEADER = re.compile(
    "content-type|retry-after(-ms)?|x-should-retry|(x-)?request-id|(x|anthropic)-ratelimit-.*", re.I
)
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_OUTPUT_LIMITS = "max_completion_tokens", "max_output_tokens", "max_tokens"
# Estimates. Text has about four bytes to a token, and a picture far more.
_BYTES_PER_TOKEN = 3
_TOKENS_WITHOUT_A_LIMIT = 8192
_TOKENS_PER_FILE = 2000
_FILE = re.compile(rb'(?:;base64,|"data":\s*")[A-Za-z0-9+/]{1000,}')
_MAX_COUNT = 2**40


class Tokens(NamedTuple):
    input: int = 0  # with the two kinds below
    output: int = 0
    cached: int = 0
    cache_write: int = 0


class ModelRequest(Struct, frozen=True):
    endpoint: Endpoint
    url: URL
    headers: dict[str, str]
    body: bytes | None = None  # as it is sent
    model: str = ""
    content: str = ""  # a digest, the same however the JSON is spaced and ordered
    estimate: Tokens = Tokens()
    hides_usage: bool = False  # the gateway has asked for it, and the client has not
    prompt: Any = None  # only with `record_prompts`
    choices: int = 1


def endpoint_at(target: Target, method: str, path: str) -> Endpoint:
    """Clients differ in whether `/v1` is a part of the base URL."""
    served = _ENDPOINTS[target.api] if target.api else ()
    for endpoint in served:
        is_same = endpoint == path.removeprefix("v1/").removesuffix("/")
        if is_same and method == ("GET" if endpoint == "models" else "POST"):
            return endpoint
    if not served:
        raise NotFound("not_a_model_target", f"the target {target.id} has no `api`")
    detail = f"{method} {path[:100]!r} is not passed on to {target.id}, only {', '.join(served)}"
    raise NotFound("path_not_served", detail)


def read(
    target: Target,
    endpoint: Endpoint,
    query: Mapping[str, str],
    given: Mapping[str, str],
    data: bytes,
    max_nesting: int,
) -> ModelRequest:
    base, path = target.url, target.url.path.rstrip("/")
    path = f"{path.removesuffix('/v1')}/v1" if target.api == "anthropic" else path
    url = base.with_path(f"{path}/{endpoint}").with_query({**query, **base.query})
    fixed = {name.lower() for name in target.headers}
    headers = {n: given[n] for n in _REQUEST_HEADERS if n in given and n.lower() not in fixed}
    if endpoint == "models":
        return ModelRequest(endpoint, url, headers)
    body = codec.parse(data, dict[str, Any], max_nesting)
    model = codec.convert(body.get("model"), Key, "/model")
    if body.get("background"):
        raise invalid_field("/background", "a reply that is fetched later cannot be metered")
    options = body.get("stream_options") or {}
    if not isinstance(options, dict):
        raise invalid_field("/stream_options", "must be an object")
    estimate = Tokens(_input_tokens(data), 0 if endpoint == "embeddings" else _output_tokens(body))
    is_silent = endpoint == "chat/completions" and not options.get("include_usage")
    if hides_usage := bool(is_silent and body.get("stream")):
        data = _asking_for_usage(data, body, options)
    return ModelRequest(
        endpoint,
        url,
        headers | {"Content-Type": codec.JSON},
        data,
        model,
        codec.digest([target.id, endpoint, body]),
        estimate,
        hides_usage,
        body if target.record_prompts else None,
        _count(body, "n") or 1,
    )


def reply_headers(given: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in given.items() if _REPLY_HEADER.fullmatch(name)}


def tokens_in(usage: Any, api: ModelApi | None) -> Tokens | None:
    """None unless it has a count."""
    given = _count(usage, "prompt_tokens") or _count(usage, "input_tokens")
    made = _count(usage, "completion_tokens") or _count(usage, "output_tokens")
    if api == "anthropic":  # whose count of input leaves the cache out
        cached = _count(usage, "cache_read_input_tokens")
        written = _count(usage, "cache_creation_input_tokens")
        given += cached + written
    elif given:
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        cached = min(_count(details, "cached_tokens"), given)
        written = min(_count(details, "cache_write_tokens"), given - cached)
        # Some providers count reasoning only in the total.
        made = max(made, _count(usage, "total_tokens") - given)
    else:
        given, cached, written = max(_count(usage, "total_tokens") - made, 0), 0, 0
    return Tokens(given, made, cached, written) if given or made else None


def most_tokens_in(size: int) -> int:
    return size // _BYTES_PER_TOKEN


def error_body(error: AgentReachError) -> bytes:
    """In the shapes of both protocols at once, as the target may be unknown."""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    kind = "api_error" if error.status >= 500 else kind
    inner = {"type": kind, "message": error.detail, "code": error.code, "param": None}
    return codec.to_json({"type": "error", "error": inner})


def too_large(target: Target) -> InvalidRequest:
    detail = f"the body is larger than max_request_bytes ({target.max_request_bytes})"
    return InvalidRequest("body_too_large", detail, status=413)


def _count(holder: Any, name: str) -> int:
    value = holder.get(name) if isinstance(holder, dict) else None
    return int(min(max(value, 0), _MAX_COUNT)) if isinstance(value, int | float) else 0


def _input_tokens(data: bytes) -> int:
    files = [each.end() - each.start() for each in _FILE.finditer(data)]
    return most_tokens_in(len(data) - sum(files)) + _TOKENS_PER_FILE * len(files)


def _output_tokens(body: dict[str, Any]) -> int:
    limit = max(_count(body, name) for name in _OUTPUT_LIMITS) or _TOKENS_WITHOUT_A_LIMIT
    return min(limit * (_count(body, "n") or 1), _MAX_COUNT)


def _asking_for_usage(data: bytes, body: dict[str, Any], options: dict[str, Any]) -> bytes:
    if "stream_options" in body:
        return codec.to_json(body | {"stream_options": options | {"include_usage": True}})
    return data.rstrip()[:-1] + b',"stream_options":{"include_usage":true}}'
