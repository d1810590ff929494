"""Reading another agent's card.

Few cards are as the specification has them, and the SDK refuses a whole card for one odd field.
So only what a hop needs is read, and the settings fill in what is missing.
"""

from typing import Any

from a2a import types as a2a
from a2a.client.card_resolver import parse_agent_card
from yarl import URL

from agent_reach.protocol import codec
from agent_reach_router.transports.connector import AgentUnavailable

BINDINGS = ["JSONRPC", "HTTP+JSON"]

_NAMES = "agent-card.json", "agent.json"  # the second is from before 0.3
_OF_CARD = {"name", "description", "defaultInputModes", "supportedInterfaces"}
_OF_SKILL = {"id", "name", "description", "tags", "examples", "inputModes"}


def urls(base: URL) -> list[URL]:
    """Where to look for the card, in order."""
    if base.suffix == ".json":
        return [base]
    return [(base / ".well-known" / name).with_query(base.query) for name in _NAMES]


def parse(body: bytes, max_nesting: int) -> a2a.AgentCard:
    try:
        given = _tidied(codec.parse(body, dict[str, Any], max_nesting))
        card = _only(_OF_CARD, given)
        card["skills"] = [_only(_OF_SKILL, each) for each in given.get("skills", [])]
        card["capabilities"] = _only({"streaming"}, given.get("capabilities", {}))
        card["supportedInterfaces"] = card.get("supportedInterfaces") or _old_interfaces(given)
        parsed = parse_agent_card(card)
    except Exception as error:
        raise AgentUnavailable(f"the agent card is malformed: {error}") from None
    if not (parsed.name or parsed.skills or given.keys() & {"url", "supportedInterfaces"}):
        raise AgentUnavailable("the agent card is malformed: it has no name, no skills and no url")
    for interface in parsed.supported_interfaces:
        interface.protocol_binding = interface.protocol_binding.upper() or "JSONRPC"
    for skill in parsed.skills:
        skill.id = skill.id or skill.name
    return parsed


def pin_origin(card: a2a.AgentCard, configured: URL) -> list[str]:
    """A card chooses the path, but not who gets the credentials. Many name localhost by mistake."""
    warnings, base = set(), _endpoint(configured)
    for interface in card.supported_interfaces:
        if interface.protocol_binding not in BINDINGS:
            continue
        try:
            named = configured.join(URL(interface.url)) if interface.url else base
            origin = named.origin()
        except ValueError:
            raise AgentUnavailable(
                "the agent card is malformed: an interface's url is not a URL"
            ) from None
        if origin != base.origin():
            warnings.add(f"its card names {origin}, but hops go to {base.origin()}")
            is_bare = named.path == "/" and configured.suffix != ".json"
            named = base if is_bare else base.origin().join(named.relative())
        interface.url = str(named.update_query(configured.query))
    return sorted(warnings)


def _endpoint(configured: URL) -> URL:
    """Where the agent is, if its card does not say."""
    if configured.suffix != ".json":
        return configured
    folder = configured.parent
    return folder.parent if folder.name == ".well-known" else folder


def _old_interfaces(card: dict[str, Any]) -> list[dict[str, Any]]:
    """The old shape means 0.3, whatever version the card claims."""
    main = {"url": card.get("url"), "transport": card.get("preferredTransport")}
    return [
        {"url": each.get("url"), "protocolBinding": each.get("transport"), "protocolVersion": "0.3"}
        for each in (main, *card.get("additionalInterfaces", []))
    ]


def _tidied(value: Any) -> Any:
    """A model that was dumped as it is has nulls for what is unset, and names in snake case."""
    if isinstance(value, dict):
        return {_camel(key): _tidied(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_tidied(each) for each in value if each is not None]
    return value


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))


def _only(names: set[str], fields: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in fields.items() if name in names}
