"""The status page's sessions that were ended before their time, so that no copy of a cookie works.

They are kept as each session's id with the Unix time at which it began. Merging is a union, so
registries that swap them in any order agree.
"""

from collections.abc import Mapping

SESSION_SEC = 12 * 3600
_MAX_SIGN_OUTS = 1000


def has_ended(session_id: str, began_at: int, sign_outs: Mapping[str, int]) -> bool:
    """A full table may have dropped older sign-outs, so it ends every session that is as old."""
    is_full = len(sign_outs) >= _MAX_SIGN_OUTS
    return session_id in sign_outs or (is_full and began_at <= min(sign_outs.values()))


def merged(ours: Mapping[str, int], theirs: Mapping[str, int], now: float) -> dict[str, int]:
    """Without the sessions that have expired anyway."""
    both = sorted((began_at, key) for key, began_at in {**ours, **theirs}.items())
    return {key: at for at, key in both[-_MAX_SIGN_OUTS:] if at + SESSION_SEC + 1 >= now}
