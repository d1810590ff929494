"""A2A's data parts are protobuf's, and hold every number as a double."""

import math
from typing import Any

_LARGEST_EXACT = 2**53


def with_integers(value: Any) -> Any:
    """3.0 was most likely 3, and more programs take 3 for a float than 3.0 for an integer."""
    if isinstance(value, dict):
        return {key: with_integers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_integers(each) for each in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_EXACT
    return int(value) if is_whole else value


def fits_data_part(value: Any, max_depth: float = math.inf) -> bool:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return max_depth > 0 and all(fits_data_part(each, max_depth - 1) for each in inner)
    return not isinstance(value, int) or abs(value) <= _LARGEST_EXACT
