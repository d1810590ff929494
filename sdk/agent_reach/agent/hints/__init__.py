"""From type hints to JSON Schemas, and between JSON values and the hinted types.

msgspec does this fast, but skips metadata that is not its own. pydantic is optional, and reads
some types in another way (bytes as UTF-8). So neither is given a whole hint that it would get
wrong: `compiler` takes such a hint apart, into `shapes` that each library can be trusted with.

A hint that cannot be honoured raises TypeError. A value that does not fit raises
`msgspec.ValidationError`.
"""

from typing import Any

from agent_reach.agent.hints.compiler import Compiler
from agent_reach.agent.hints.definitions import Mode


def schema_of(kind: Any, mode: Mode = "validation") -> dict[str, Any]:
    """A value may be written ("serialization") otherwise than it is read."""
    return Compiler().shape(kind).document(mode)


def convert(value: Any, kind: Any) -> Any:
    """A JSON value as the hinted type. To convert many, keep `Compiler().shape(kind)`."""
    return Compiler().shape(kind).read(value)
