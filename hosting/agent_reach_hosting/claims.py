"""Which identities a verified JWT stands for."""

from collections.abc import Mapping
from typing import Any

from agent_reach.protocol import codec
from agent_reach_hosting.settings import Identity, Settings

_SPACE_SEPARATED = "scope", "scp"  # RFC 8693, section 4.2, and its other spelling


def identities_of(claims: Mapping[str, Any], settings: Settings) -> list[Identity]:
    """It acts as the first. A `sub` that names an identity settles it, so one can be shut out.

    An identity with `jwt_claims` is never had by its name alone.
    """
    named = settings.identities.get(str(claims["sub"]))
    if named and not named.jwt_claims:
        return [named]
    fitting = [
        identity
        for identity in settings.identities_by_claims
        if all(
            value in _values(claims, name) for name, value in (identity.jwt_claims or {}).items()
        )
    ]
    return [each for each in fitting if each.enabled] or fitting


def _values(claims: Mapping[str, Any], name: str) -> list[str]:
    """As text. Dots lead into an object, unless a claim has that very name, as a URL may."""
    value: Any = claims
    for step in [name] if name in claims else name.split("."):
        value = value.get(step) if isinstance(value, Mapping) else None
    if name in _SPACE_SEPARATED and isinstance(value, str):
        return value.split()
    return [
        each if isinstance(each, str) else codec.to_json(each).decode()
        for each in (value if isinstance(value, list) else [value])
        if isinstance(each, str | int)
    ]
