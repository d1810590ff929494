"""`agent-reach check` for model targets: what `serve` accepts, but a request would trip on."""

import re
from collections.abc import Iterator
from importlib.util import find_spec

from agent_reach_hosting.settings import Settings

_ENDPOINT = re.compile(r"/(chat/completions|responses|embeddings|messages)/?$")


def warnings(settings: Settings, *, elsewhere: bool) -> Iterator[str]:
    """Another machine may have the `prices` extra, though this one has not."""
    may_have_extra = elsewhere or find_spec("genai_prices") is not None
    for target in settings.targets:
        if not (target.api and target.enabled):
            continue
        if found := _ENDPOINT.search(target.url.path):
            yield f"target {target.id}: base_url should end before /{found[1]}, which clients add"
        allowed = ["*"] if target.models is None and not target.prices else target.models or ()
        unpriced = [each for each in allowed if not target.price_of(each)]
        if unpriced and not may_have_extra:
            yield (
                f"target {target.id}: no price for {', '.join(unpriced)}, so the cost is unknown "
                "and a budget with a cost refuses it; set `prices`, or install the `prices` extra"
            )
