"""From type hints to JSON Schemas, and between JSON values and the hinted types.

msgspec does this fast, but skips metadata that is not its own. pydantic is optional, and reads
some types in another way (bytes as UTF-8). So neither is given a whole hint that it would get
wrong: `compiler` takes such a hint apart, into `shapes` that each library can be trusted with.

A hint that cannot be honoured raises TypeError. A value that does not fit raises
`msgspec.ValidationError`.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agent_reach.protocol.hints.definitions import Mode
    from agent_reach.protocol.hints.shapes import Shape


def shape_of(hint: Any) -> "Shape":
    try:
        return _compiled(hint, repr(hint))
    except TypeError:  # it cannot be hashed, or else this raises again
        return _compiled.__wrapped__(hint, "")


def schema_of(kind: Any, mode: "Mode" = "validation") -> dict[str, Any]:
    """A value may be written ("serialization") otherwise than it is read."""
    return shape_of(kind).document(mode)


def convert(value: Any, kind: Any) -> Any:
    """A JSON value as the hinted type."""
    return shape_of(kind).read(value)


@lru_cache(maxsize=256)
def _compiled(hint: Any, spelling: str) -> "Shape":
    """`A | B` equals `B | A`, but the first member that fits is taken, so the spelling counts."""
    from agent_reach.protocol.hints.compiler import Compiler  # `import agent_reach` does without it

    return Compiler().shape(hint)
