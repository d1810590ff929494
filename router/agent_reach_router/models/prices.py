"""What tokens cost: by the target's own `prices`, or else by the data of the `prices` extra."""

import asyncio
import contextlib
import importlib
from functools import lru_cache
from typing import TYPE_CHECKING

from agent_reach_hosting.settings.targets import Target
from agent_reach_router.models.apis import Tokens

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation


class Prices:
    def __init__(self) -> None:
        self._has_extra: bool | None = None

    async def load(self) -> None:
        """That takes half a second, so it waits for the first request, and is done in a thread."""
        if self._has_extra is None:
            self._has_extra = await asyncio.to_thread(_load_extra)

    def cost(self, target: Target, model: str, tokens: Tokens) -> float | None:
        """None if the price is unknown."""
        if price := target.price_of(model):
            cached = price.input if price.cached is None else price.cached
            written = price.input if price.cache_write is None else price.cache_write
            plain = tokens.input - tokens.cached - tokens.cache_write
            cost = plain * price.input + tokens.output * price.output
            return (cost + tokens.cached * cached + tokens.cache_write * written) / 1e6
        if not self._has_extra or not (found := _listed(target.base_url, target.api, model)):
            return None
        from genai_prices import Usage

        used = Usage(
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cache_read_tokens=tokens.cached or None,
            cache_write_tokens=tokens.cache_write or None,
        )
        return float(found.model.calc_price(used, found.provider).total_price)


def _load_extra() -> bool:
    try:
        importlib.import_module("genai_prices.data")
    except ImportError:
        return False
    return True


@lru_cache(maxsize=1024)
def _listed(base_url: str, api: str, model: str) -> "PriceCalculation | None":
    """At a host that is not listed, such as a company's proxy, the protocol's maker sets it."""
    from genai_prices import Usage, calc_price

    some = Usage(input_tokens=1, output_tokens=1)
    with contextlib.suppress(LookupError):
        return _if_by_token(calc_price(some, model, provider_api_url=base_url))
    with contextlib.suppress(LookupError):
        return _if_by_token(calc_price(some, model, provider_id=api))
    return None


def _if_by_token(found: "PriceCalculation") -> "PriceCalculation | None":
    """A model that is priced by the hour or by the page is not free."""
    is_free = not any(it for name, it in vars(found.model_price).items() if name[0] != "_")
    return found if found.total_price or is_free else None
