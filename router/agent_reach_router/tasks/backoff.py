"""What a failed attempt costs its task, and how long the next one waits."""

from collections.abc import Sequence
from random import Random

from agent_reach.protocol.tasks import Attempt

_SHORTEST_SEC = 0.05  # that a handler can ask for
_LONGEST_SEC = 60
# After failures that cost nothing, a task soon stands in line again, where it can be a probe.
_MAX_FREE_DOUBLINGS = 3
# After this many crashes under a hop: how many such hops may share an instance.
_SUSPECTS_TOGETHER = {2: 8}
_ISOLATED_FROM = 3


def failures(tried: Sequence[Attempt], *, on_fallback: bool) -> list[Attempt]:
    """The hop's own candidates and the fallback are counted apart."""
    return [
        each
        for each in tried
        if each.status in ("failed", "timed_out")
        and (each.matched_by == "fallback_tags") == on_fallback
        and not was_deferred(each)
    ]


def was_deferred(attempt: Attempt) -> bool:
    """An agent may give its own failure such a code, but that one counts."""
    code = attempt.error and attempt.error.code
    return not attempt.counts and code in ("unreachable", "retry_later")


def spent(tried: Sequence[Attempt], *, on_fallback: bool) -> int:
    """Once a crash is known to be the hop's doing, so are those that it shared with others."""
    failed = failures(tried, on_fallback=on_fallback)
    is_poison = any(each.counts and _is_crash(each) for each in failed[-1:])
    return sum(each.counts or (is_poison and _is_crash(each)) for each in failed)


def max_suspects(tried: Sequence[Attempt]) -> int | None:
    """One payload can kill a process, and with it the hops of all its neighbours.

    One crash is routine. Hops that keep meeting crashes are kept ever further apart, until the one
    that is to blame has crashed with no other suspect beside it.
    """
    crashes = sum(map(_is_crash, tried))
    return 1 if crashes >= _ISOLATED_FROM else _SUSPECTS_TOGETHER.get(crashes)


def pause_sec(failed: Sequence[Attempt], first_sec: float, random: Random) -> float:
    """Doubling, and jittered so that tasks which failed together do not return together."""
    counted = sum(each.counts for each in failed)
    doublings = max(counted, min(len(failed), _MAX_FREE_DOUBLINGS + 1), 1) - 1
    grown_sec = min(first_sec * 2.0 ** min(doublings, 32), max(_LONGEST_SEC, first_sec))
    return grown_sec * random.uniform(1, 1.5)


def deferral_sec(asked_sec: float, tried: Sequence[Attempt], random: Random) -> float:
    """A handler that keeps asking for no pause gets a growing one, to spare the journal."""
    return max(asked_sec * random.uniform(1, 1.1), _SHORTEST_SEC * 1.25 ** min(len(tried) - 1, 20))


def _is_crash(attempt: Attempt) -> bool:
    return attempt.error is not None and attempt.error.code == "connection_lost"
