"""Writing calls. Taking the keys, spending quota and recording the call are one transaction."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from agent_reach_router.journal import (
    operations,
    outbox,
    quotas,
    routers,
    side_effects,
    task_writes,
)
from agent_reach_router.journal.quotas import OverQuota, Quota
from agent_reach_router.journal.script import Row, Script, Sql, SqlValues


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
    tree: str | None
    effect: str | None
    hold_kind: str | None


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
    takes_keys_over: bool = False  # from whichever calls have them
    frees_keys: bool = False
    has_failed: bool = False  # and it is some hop's operation
    signalled_tasks: Collection[str] = ()
    only_while_driving: str | None = None  # a task that must still be this router's

    @property
    def subjects(self) -> Iterator[str]:
        yield f"call {self.row.call_id}"
        yield from (f"key {key.text}" for key in self.keys)
        yield from (f"quota {quota.key}" for quota in self.quotas)
        yield from map(task_writes.subject, self.signalled_tasks)
        if self.row.tree:
            yield side_effects.subject(self.row.tree)
        if self.only_while_driving:
            yield task_writes.subject(self.only_while_driving)


# `known`: another call has one of its keys.
Verdict = Literal["accepted", "known", "stale", "no_room", "taken_over"] | OverQuota

_CHANGING = CallRow._fields[CallRow._fields.index("revision") :]
_PUT_CALLS = f"""
    INSERT INTO calls ({", ".join(CallRow._fields)}) {{values}} ON CONFLICT (call_id)
    DO UPDATE SET {", ".join(f"{column} = excluded.{column}" for column in _CHANGING)}"""
_PUT_KEYS = """
    INSERT INTO call_keys {values} ON CONFLICT (key)
    DO UPDATE SET call_id = excluded.call_id, until = excluded.until"""
_COUNT_REPEATS = """
    INSERT INTO call_repeats {values} ON CONFLICT (call_id, router_id)
    DO UPDATE SET count = call_repeats.count + excluded.count"""


def save(changes: list[CallChange]) -> Script[list[Verdict]]:
    [(now,)] = yield Sql("SELECT unix_now()")
    revisions = yield from _revisions(
        [each.row.call_id for each in changes if each.row.revision > 1]
    )
    known = yield from known_keys(
        [key.text for each in changes if not each.takes_keys_over for key in each.keys]
    )
    ledger = yield from quotas.load((quota for each in changes for quota in each.quotas), now)
    owners = yield from _owners({each.only_while_driving for each in changes} - {None})
    verdicts: list[Verdict] = []
    accepted: dict[str, CallChange] = {}
    keys: list[Row] = []
    for change in changes:
        call_id, revision = change.row.call_id, change.row.revision
        verdict: Verdict
        if any(key.text in known for key in change.keys):
            verdict = "known"
        elif revision != revisions.get(call_id, 0) + 1 or call_id in accepted:
            verdict = "stale"
        elif (run_id := change.only_while_driving) and owners.get(run_id) != change.router_id:
            verdict = "taken_over"
        elif change.only_as_repeat:
            verdict = "no_room"
        elif change.quotas and (over := ledger.spend(change.quotas)):
            verdict = over
        else:
            verdict, accepted[call_id] = "accepted", change
            for text, for_sec in change.keys:
                known[text] = call_id
                keys.append((text, call_id, for_sec and now + for_sec))
        verdicts.append(verdict)
    yield SqlValues(_PUT_CALLS, [change.row for change in accepted.values()])
    yield from put_keys(keys)
    yield from ledger.save()
    yield from _consequences(list(accepted.values()))
    return verdicts


def put_keys(rows: Sequence[Row]) -> Script[None]:
    yield SqlValues(_PUT_KEYS, rows)


def add_repeat(
    call_id: str, router_id: str, keys: Sequence[Key], wording: Key | None
) -> Script[None]:
    """A repeat's own name and words stay tied to the call that it was folded into."""
    yield SqlValues(_COUNT_REPEATS, [(call_id, router_id, 1)])
    if wording:
        yield from put_keys([(wording.text, call_id, None)])
        yield SqlValues(
            "INSERT INTO call_keys {values} ON CONFLICT DO NOTHING", [(keys[0].text, call_id, None)]
        )


def end_repeat_holds(task_id: str) -> Script[None]:
    """Its hop is over. They hold the task no longer, and are due to be discarded."""
    yield Sql(
        """UPDATE calls SET holds_task_id = NULL, hold_until = 0
           WHERE holds_task_id = ? AND hold_kind = 'possible_repeat'""",
        (task_id,),
    )


def delete(call_ids: list[str]) -> Script[None]:
    for table in ("calls", "call_keys", "call_repeats", "side_effects"):
        yield Sql(f"DELETE FROM {table} WHERE call_id IN ?", [call_ids])


def _consequences(changes: list[CallChange]) -> Script[None]:
    for change in changes:
        if change.frees_keys:
            yield Sql("DELETE FROM call_keys WHERE call_id = ?", (change.row.call_id,))
        elif change.has_failed:
            yield from operations.mark_failed("call", change.row.call_id)
            if change.row.effect == "perhaps_applied":
                yield from side_effects.put_in_doubt(change.row.call_id)
    yield from outbox.add([message for change in changes for message in change.messages])
    yield from routers.signal_owners(
        [(task_id, change.router_id) for change in changes for task_id in change.signalled_tasks]
    )


def _revisions(call_ids: list[str]) -> Script[dict[str, int]]:
    if not call_ids:
        return {}
    rows = yield Sql("SELECT call_id, revision FROM calls WHERE call_id IN ?", [call_ids])
    return {row[0]: row[1] for row in rows}


def _owners(task_ids: set[str | None]) -> Script[dict[str, str | None]]:
    if not task_ids:
        return {}
    rows = yield Sql("SELECT task_id, owner FROM tasks WHERE task_id IN ?", [list(task_ids)])
    return {row[0]: row[1] for row in rows}


def known_keys(keys: list[str]) -> Script[dict[str, str]]:
    if not keys:
        return {}
    rows = yield Sql(
        "SELECT key, call_id FROM call_keys WHERE key IN ? AND coalesce(until > unix_now(), TRUE)",
        [keys],
    )
    return {row[0]: row[1] for row in rows}
