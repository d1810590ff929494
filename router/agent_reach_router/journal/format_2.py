"""Brings the values of format 1 up to format 2, in which tasks and calls know their trees.

It works on plain JSON, so that it stays right however the classes change, and a page at a time.
"""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from agent_reach.protocol import codec
from agent_reach.protocol.effects import classify
from agent_reach_router.journal.script import Script, Sql, SqlValues

_PAGE = 500
_HOLD_KINDS = {"needs_human": "human", "paused": "pause"}
_LOST = {"read_timeout", "connection_lost", "reply_too_large", "router_lost", "internal_error"}


class _Document:
    """A JSON object whose fields are decoded only when they are asked for."""

    def __init__(self, stored: bytes) -> None:
        self._fields: dict[str, Any] = msgspec.json.decode(stored, type=dict[str, Raw])

    def __getitem__(self, name: str) -> Any:
        value = self._fields.get(name)
        return msgspec.json.decode(value) if isinstance(value, Raw) else value

    def update(self, **fields: Any) -> None:
        self._fields |= fields

    def encode(self) -> bytes:
        return codec.to_json(self._fields)


class _Task(NamedTuple):
    record: _Document
    progress: _Document

    @property
    def call_scope(self) -> str:
        own = f"{self.record['task_id']} {self.record['identity_id']}"
        return self.progress["call_scope"] or own

    def level(self, name: str, at: str) -> tuple[str, int]:
        """The hop or flow step, and its attempt, that began this at this time."""
        if self.progress["flow"]:
            part, began = re.sub(r"\.r\d+|#\d+$", "", name), self.record["created_at"]
        else:
            attempts = self.record["attempts"] or [{"hop": 1, "started_at": at}]
            earlier = [each for each in attempts if _micros(each["started_at"]) <= _micros(at)]
            part, began = map((earlier or attempts)[-1].get, ("hop", "started_at"))
        return f"{self.call_scope[:16]} {codec.digest([self.call_scope, part])}", _micros(began)


class _Place(NamedTuple):
    root: _Task
    levels: list[tuple[str, int, str]]


def rewrite() -> Script[None]:
    yield from _each("tasks", "task_id", _rewrite_task)
    yield from _each("calls", "call_id", _rewrite_call)


def _each(table: str, id_column: str, rewrite_one: Callable[[str], Script[None]]) -> Script[None]:
    after = ""
    while rows := (
        yield Sql(
            f"SELECT {id_column} FROM {table} WHERE {id_column} > ? ORDER BY 1 LIMIT {_PAGE}",
            (after,),
        )
    ):
        for (after,) in rows:
            yield from rewrite_one(after)


def _rewrite_task(task_id: str) -> Script[None]:
    if (task := (yield from _load(task_id))) is None:
        return
    record, progress = task
    if hold := record["hold"]:
        record.update(hold=hold | {"kind": _HOLD_KINDS.get(record["state"], "approval")})
    if is_placed := record["state"] in ("queued", "running", "awaiting_approval", "paused"):
        progress.update(has_fitted=True)
        record.update(attempts=list(map(_with_cost, record["attempts"] or ())))
    root, levels = yield from _place_of(task)
    if levels:
        record.update(root_task_id=root.record["task_id"])
        progress.update(tree=root.call_scope, levels=levels)
        scope, attempt, key = levels[-1]
        asked = {name: each for name, each in record["request"].items() if name != "task_id"}
        operation = scope, key, "subtask", task_id, codec.digest(asked), 0.0
        who = root.record["task_id"], record["parent_task_id"], attempt, attempt
        # Whether a handler got past its failure is not known, so that is replayed.
        yield SqlValues(
            """INSERT INTO operations {values} ON CONFLICT (scope, key) DO UPDATE
               SET ref = excluded.ref, root_task_id = excluded.root_task_id,
                   task_id = excluded.task_id, attempt = excluded.attempt
               WHERE excluded.attempt > operations.attempt""",
            [(*operation, *who, 0, int(bool(record["error"])), 0, 0)],
        )
    if hold or levels or is_placed:
        yield from _save(task)
    if record["retry_of"] and (old := (yield from _load(record["retry_of"]))):
        other = yield from _load(old.record["retried_as"] or "")
        if other is None or other.record["error"]:  # one that is open or has succeeded counts first
            old.record.update(retried_as=task_id)
            yield from _save(old)


def _with_cost(attempt: dict[str, Any]) -> dict[str, Any]:
    return attempt | {"counts": (attempt["error"] or {}).get("code") != "unreachable"}


def _rewrite_call(call_id: str) -> Script[None]:
    [stored] = yield Sql("SELECT record, progress FROM calls WHERE call_id = ?", (call_id,))
    record, progress = map(_Document, stored)
    origin, tree, is_unsafe = progress["origin"], None, not progress["safe_to_repeat"]
    if (
        origin is None
        and record["state"] in ("delivered", "refused")
        and not record["attempts"][1:]
    ):
        return
    effect = _effect_of(record, is_unsafe)
    record.update(effect=effect)
    progress.update(is_write=is_unsafe, is_approved=bool(record["interventions"]))
    if origin is not None:
        origin |= {"task_id": record["task_id"], "root_task_id": record["task_id"]}
        tree = origin["tree"] = origin["scope"]
        if task := (yield from _load(record["task_id"])):
            root, levels = yield from _place_of(task)
            origin["root_task_id"] = root.record["task_id"]
            if tree:
                name, tree = record["request_id"], root.call_scope
                levels.append((*task.level(name or "", record["created_at"]), ""))
                origin |= {"tree": tree, "levels": levels}
                if task.progress["flow"]:
                    name = origin["step"] = re.sub(r"\.r\d+|#\d+$", "", name)
                action = ":".join(filter(None, (record["target_id"], record["action"])))
                what = call_id, action if is_unsafe else None, name, progress["content"]
                yield SqlValues(
                    """INSERT INTO side_effects (call_id, action, request_id, content, scope,
                                                 attempt, branch, first_attempt) {values}""",
                    [(*what, *level, level[1]) for level in levels],
                )
                if effect == "perhaps_applied":
                    yield Sql("UPDATE side_effects SET failed_at = 0 WHERE call_id = ?", (call_id,))
        record.update(root_task_id=origin["root_task_id"])
        progress.update(origin=origin)
    hold_kind = "approval" if record["hold"] else None
    yield Sql(
        """UPDATE calls SET record = ?, progress = ?, tree = ?, effect = ?, hold_kind = ?
           WHERE call_id = ?""",
        (record.encode(), progress.encode(), tree, effect, hold_kind, call_id),
    )


def _effect_of(record: _Document, is_unsafe: bool) -> str | None:
    """Format 1 took a 5xx to mean that nothing was done. Such a call is not sent again unasked."""
    if not record["attempts"] or record["state"] == "degraded":
        return None
    last = "not_applied"
    if record["state"] == "delivered":
        last = classify(record["result"]["status"], is_read=not is_unsafe)
    may_have_arrived = any(
        (each["status"] or 0) in (range(500, 600) if is_unsafe else (502, 504))
        or (each["error"] and each["error"]["code"] in _LOST)
        for each in record["attempts"]
    )
    return "perhaps_applied" if may_have_arrived and last != "applied" else last


def _place_of(task: _Task) -> Script[_Place]:
    levels: list[tuple[str, int, str]] = []
    while parent := (yield from _load(task.record["parent_task_id"] or "")):
        name = task.record["task_id"].partition(":")[2]
        levels.insert(0, (*parent.level(name, task.record["created_at"]), task.call_scope))
        task = parent
    return _Place(task, levels)


def _load(task_id: str) -> Script[_Task | None]:
    select = Sql("SELECT record, progress FROM tasks WHERE task_id = ?", (task_id,))
    rows = (yield select) if task_id else []
    return _Task(*map(_Document, rows[0])) if rows else None


def _save(task: _Task) -> Script[None]:
    yield Sql(
        "UPDATE tasks SET record = ?, progress = ? WHERE task_id = ?",
        (task.record.encode(), task.progress.encode(), task.record["task_id"]),
    )


def _micros(moment: str) -> int:
    return round(datetime.fromisoformat(moment).timestamp() * 1e6)
