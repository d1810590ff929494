"""What work has used, and how much it may use."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=2**40)]
Money = Annotated[float, Meta(ge=0, le=1e12)]
Dimension = Literal["hour", "day", "agent", "skill", "model", "identity", "end_user", "label"]


class Usage(Struct, frozen=True):
    input_tokens: int = 0  # with the cached ones
    output_tokens: int = 0  # with those spent on reasoning
    cached_tokens: int = 0
    cost: float | None = 0.0  # None if the price of any of it is unknown
    model_calls: int = 0  # that were paid for
    replayed_calls: int = 0
    tasks: int = 1
    estimated_calls: int = 0  # of the `model_calls`, those charged an estimate


class Budget(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """For a whole tree, and its retries."""

    cost: Money | None = None
    tokens: Count | None = None  # input and output together
    tasks: Annotated[int, Meta(ge=1, le=2**40)] | None = None  # with the root


class UsageReport(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a handler has spent without the gateway."""

    input_tokens: Count = 0
    output_tokens: Count = 0
    cached_tokens: Count = 0
    cost: Money | None = None
    model: Annotated[str, Meta(pattern=r"^[^\x00-\x1f]*$(?!\n)", max_length=256)] = ""


class UsageGroup(Struct, frozen=True):
    """What was used by all that has these values. `cost` leaves out the `unpriced_calls`."""

    group: dict[str, str | None]
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost: float | None  # None if none of it has a price
    unpriced_calls: int
    model_calls: int
    replayed_calls: int
    estimated_calls: int = 0
