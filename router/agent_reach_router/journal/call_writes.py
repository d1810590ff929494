"""Writing calls. Finding a repeat, spending quota and claiming the call are one transaction.

So of any number of equal calls, on any number of routers, one is claimed, and only that one spends.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from agent_reach_router.journal import outbox, quotas, routers
from agent_reach_router.journal.quotas import OverQuota, Quota
from agent_reach_router.journal.script import Row, Script, Sql, SqlValues, marks


class CallRow(NamedTuple):
    call_id: str
    identity_id: str | None
    target_id: str
    task_id: str | None
    skill_id: str | None
    created_at: float
    revision: int
    state: str
    owner: str | None
    hold_until: float | None
    holds_task_id: str | None
    progress: bytes
    record: bytes


class Key(NamedTuple):
    """A later call with the same text repeats this one."""

    text: str
    for_sec: float | None = None  # None: as long as the call is kept


class CallChange(Struct):
    router_id: str
    row: CallRow
    keys: Sequence[Key] = ()
    quotas: Sequence[Quota] = ()
    messages: Sequence[outbox.Message] = ()
    only_as_repeat: bool = False  # there is no room for a new call
    frees_keys: bool = False
    signals_task: bool = False


class Repeat(NamedTuple):
    call_id: str


Verdict = Literal["accepted", "stale", "no_room"] | Repeat | OverQuota

_CHANGING = CallRow._fields[CallRow._fields.index("revision") :]
_PUT_CALLS = f"""
    INSERT INTO calls ({", ".join(CallRow._fields)}) {{values}} ON CONFLICT (call_id)
    DO UPDATE SET {", ".join(f"{column} = excluded.{column}" for column in _CHANGING)}"""
_PUT_KEYS = """
    INSERT INTO call_keys {values} ON CONFLICT (key)
    DO UPDATE SET call_id = excluded.call_id, until = excluded.until"""


def save(changes: list[CallChange]) -> Script[list[Verdict]]:
    [(now,)] = yield Sql("SELECT unix_now()")
    revisions = yield from _revisions(
        [each.row.call_id for each in changes if each.row.revision > 1]
    )
    known = yield from _known([key.text for each in changes for key in each.keys], now)
    ledger = yield from quotas.load((quota for each in changes for quota in each.quotas), now)
    verdicts: list[Verdict] = []
    accepted: dict[str, CallChange] = {}
    keys: list[Row] = []
    for change in changes:
        call_id, revision = change.row.call_id, change.row.revision
        verdict: Verdict
        if earlier := next((known[key.text] for key in change.keys if key.text in known), None):
            verdict, call_id = Repeat(earlier), earlier
        elif revision != revisions.get(call_id, 0) + 1 or call_id in accepted:
            verdict = "stale"
        elif change.only_as_repeat:
            verdict = "no_room"
        elif change.quotas and (over := ledger.spend(change.quotas)):
            verdict = over
        else:
            verdict, accepted[call_id] = "accepted", change
        verdicts.append(verdict)
        for text, for_sec in change.keys:
            # A repeat's own id stays tied to the call that it was folded into.
            if text not in known and (verdict == "accepted" or (earlier and for_sec is None)):
                known[text] = call_id
                keys.append((text, call_id, for_sec and now + for_sec))
    yield SqlValues(_PUT_CALLS, [change.row for change in accepted.values()])
    yield SqlValues(_PUT_KEYS, keys)
    yield from ledger.save()
    yield from _side_effects(list(accepted.values()))
    for repeat, count in Counter(each for each in verdicts if isinstance(each, Repeat)).items():
        yield Sql(
            "UPDATE calls SET repeats = repeats + ? WHERE call_id = ?", (count, repeat.call_id)
        )
    return verdicts


def delete(call_ids: Sequence[str]) -> Script[None]:
    for table in ("calls", "call_keys"):
        yield Sql(f"DELETE FROM {table} WHERE call_id IN ({marks(call_ids)})", call_ids)


def _side_effects(changes: list[CallChange]) -> Script[None]:
    for change in changes:
        if change.frees_keys:
            yield Sql("DELETE FROM call_keys WHERE call_id = ?", (change.row.call_id,))
    yield from outbox.add([message for change in changes for message in change.messages])
    yield from routers.signal_owners(
        [(change.row.task_id, change.router_id) for change in changes if change.signals_task]
    )


def _revisions(call_ids: list[str]) -> Script[dict[str, int]]:
    if not call_ids:
        return {}
    rows = yield Sql(
        f"SELECT call_id, revision FROM calls WHERE call_id IN ({marks(call_ids)})", call_ids
    )
    return {row[0]: row[1] for row in rows}


def _known(keys: list[str], now: float) -> Script[dict[str, str]]:
    if not keys:
        return {}
    rows = yield Sql(
        f"""SELECT key, call_id FROM call_keys
            WHERE key IN ({marks(keys)}) AND coalesce(until > ?, TRUE)""",
        (*keys, now),
    )
    return {row[0]: row[1] for row in rows}
