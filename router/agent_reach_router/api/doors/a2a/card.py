"""The agent card. One document has the fields of 1.0 and of 0.3, since clients ask alike."""

from collections.abc import Iterable
from importlib.metadata import version
from itertools import islice
from typing import Any

from a2a.server.request_handlers.response_helpers import agent_card_to_dict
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

from agent_reach.protocol import codec
from agent_reach_router.api.doors.menu import Item

_VERSION = version("agent-reach")
_MODES = ["text/plain", codec.JSON]
_MAX_SKILLS = 1000
_DESCRIPTION = (
    "A fleet of agents. Say in words what you want, or name a skill in the message's metadata. "
    "A data part, or text that is a JSON object, is the skill's input."
)
_SCHEMAS = AgentExtension(
    uri="urn:agent-reach:skills:1",
    description="For each skill: the message metadata that chooses it, and its JSON Schemas.",
)


def card(request: web.Request, menu: Iterable[tuple[str, Item]], *, is_open: bool) -> Any:
    items = dict(islice((each for each in menu if each[1].kind != "target"), _MAX_SKILLS))
    url = f"{_own_url(request)}/a2a"
    made = AgentCard(
        name="Agent-Reach",
        description=_DESCRIPTION,
        version=_VERSION,
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=each)
            for each in ("1.0", "0.3")
        ],
        capabilities=AgentCapabilities(
            streaming=True, push_notifications=False, extensions=[_SCHEMAS]
        ),
        default_input_modes=_MODES,
        default_output_modes=_MODES,
        skills=[_skill(name, item) for name, item in items.items()],
    )
    if not is_open:
        bearer = SecurityScheme(http_auth_security_scheme=HTTPAuthSecurityScheme(scheme="bearer"))
        made.security_schemes["token"].CopyFrom(bearer)
        made.security_requirements.append(SecurityRequirement(schemes={"token": StringList()}))
    document = agent_card_to_dict(made)
    # Added last, since protobuf would turn the schemas' integers into doubles.
    document["capabilities"]["extensions"][0]["params"] = {
        name: {
            "metadata": item.wanted,
            "input_schema": item.input_schema,
            "output_schema": item.output_schema,
        }
        for name, item in items.items()
    }
    return document


def _skill(name: str, item: Item) -> AgentSkill:
    return AgentSkill(
        id=name,
        name=item.id,
        description=item.description,
        tags=item.tags or [item.kind],
        examples=item.examples,
    )


def _own_url(request: web.Request) -> str:
    """As the client sees it. The card goes to that client alone, so its word will do."""

    def forwarded(name: str, default: str) -> str:
        return request.headers.get(f"X-Forwarded-{name}", default).partition(",")[0].strip()

    scheme, host = forwarded("Proto", request.scheme), forwarded("Host", request.host)
    url = f"{scheme}://{host}{forwarded('Prefix', '').rstrip('/')}"
    return url.encode(errors="replace").decode()
