"""The agent card.

A request that names no version means 0.3, but that is how most clients of 1.0 ask too. So it gets
one document with the fields of both.
"""

from importlib.metadata import version
from itertools import islice
from typing import Any

from a2a.compat.v0_3.conversions import to_compat_agent_card
from a2a.types import (
    AgentCapabilities,
    AgentCard,
    AgentExtension,
    AgentInterface,
    AgentSkill,
    HTTPAuthSecurityScheme,
    SecurityRequirement,
    SecurityScheme,
    StringList,
)
from aiohttp import web
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped, unused-ignore]

from agent_reach.protocol import codec
from agent_reach.protocol.files import BINARY
from agent_reach_hosting.exchange import Exchange
from agent_reach_router.api.a2a.versions import VERSION_HEADER, VERSIONS
from agent_reach_router.api.tool_catalog import Item

_VERSION = version("agent-reach")
_MODES = ["text/plain", codec.JSON]
_MAX_SKILLS = 1000
# Skills come and go, and a card is one identity's own.
_CACHING = {"Cache-Control": "private, max-age=10", "Vary": f"Authorization, {VERSION_HEADER}"}
_DESCRIPTION = (
    "A fleet of agents. Say in words what you want, or name a skill in the message's metadata. "
    "A data part, or text that is a JSON object, is the skill's input."
)
_SCHEMAS = AgentExtension(
    uri="urn:agent-reach:skills:1",
    description="For each skill: the message metadata that chooses it, and its JSON Schemas.",
)


def document(exchange: Exchange, offered: dict[str, Item], *, with_old: bool) -> dict[str, Any]:
    items = dict(
        islice((each for each in offered.items() if each[1].kind != "target"), _MAX_SKILLS)
    )
    is_open = not exchange.settings.agents
    url = f"{own_url(exchange.request)}/a2a"
    made = AgentCard(
        name="Agent-Reach",
        description=_DESCRIPTION,
        version=_VERSION,
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=each)
            for each in VERSIONS
        ],
        capabilities=AgentCapabilities(
            streaming=True,
            push_notifications=False,
            extensions=[_SCHEMAS],
            extended_agent_card=not is_open,
        ),
        default_input_modes=[*_MODES, BINARY],
        default_output_modes=[*_MODES, BINARY],
        skills=[_skill(name, item) for name, item in items.items()],
    )
    if not is_open:
        bearer = SecurityScheme(http_auth_security_scheme=HTTPAuthSecurityScheme(scheme="bearer"))
        made.security_schemes["token"].CopyFrom(bearer)
        made.security_requirements.append(SecurityRequirement(schemes={"token": StringList()}))
    shown: dict[str, Any] = {"skills": []} | MessageToDict(made)
    if with_old:
        old = to_compat_agent_card(made).model_dump(mode="json", by_alias=True, exclude_none=True)
        for name, scheme in shown.get("securitySchemes", {}).items():
            scheme |= old["securitySchemes"][name]
        shown = old | shown
    # Added last, since protobuf would turn the schemas' integers into doubles.
    shown["capabilities"]["extensions"][0]["params"] = {
        name: {
            "metadata": item.wanted,
            "input_schema": item.input_schema,
            "output_schema": item.output_schema,
        }
        for name, item in items.items()
    }
    return shown


def response(request: web.Request, card: dict[str, Any]) -> web.Response:
    etag = codec.digest(card)
    if any(each.value in (etag, "*") for each in request.if_none_match or ()):
        answer = web.Response(status=304, headers=_CACHING)
    else:
        body = codec.to_json(card)
        answer = web.Response(body=body, headers=_CACHING, content_type=codec.JSON)
    answer.etag = etag
    return answer


def _skill(name: str, item: Item) -> AgentSkill:
    return AgentSkill(
        id=name,
        name=item.id,
        description=item.description,
        tags=item.tags or [item.kind],
        examples=item.examples,
    )


def own_url(request: web.Request) -> str:
    """As the client sees it. The card goes to that client alone, so its word will do."""

    def forwarded(name: str, default: str) -> str:
        return request.headers.get(f"X-Forwarded-{name}", default).partition(",")[0].strip()

    scheme, host = forwarded("Proto", request.scheme), forwarded("Host", request.host)
    url = f"{scheme}://{host}{forwarded('Prefix', '').rstrip('/')}"
    return url.encode(errors="replace").decode()
