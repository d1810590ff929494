"""What a reload has left out, and accepted work may still need.

A half-written file is often valid as far as it goes, and looks just like a deliberate removal. So
nothing more is sent to what has gone, but the work that needs it waits for a while before it fails.
Carrying on under the earlier settings would keep a removed target or identity in use. What the file
says outright, such as `enabled: false`, applies at once.
"""

from typing import NamedTuple

from msgspec.structs import replace

from agent_reach_hosting.settings import Settings, Webhook
from agent_reach_hosting.settings.approval_rules import approval_of
from agent_reach_hosting.settings.sections import OmittedList

WAIT_FOR_ENTRY_SEC = 300
# Less, because the work could go on without it, and then a removal that was meant has delayed it.
WAIT_FOR_KEY_SEC = 60

_Entry = tuple[str | None, ...]  # a kind and a name; for an action, two


class _Removal(NamedTuple):
    at: float
    keys: frozenset[str]  # that the entry had, and now lacks


class Omissions:
    def __init__(self, settings: Settings, now: float) -> None:
        self.loaded = self._in_force = settings  # as the file says
        self._started_at = now
        self._removals: dict[_Entry, _Removal] = {}
        self._webhooks: dict[Webhook, float] = {}  # with the time when each was left out

    def note(self, settings: Settings, now: float) -> None:
        before, after, removals = _entries(self.loaded), _entries(settings), {}
        for entry in {*before, *self._removals}:
            earlier = self._removals.get(entry)
            if earlier is None or now - earlier.at >= WAIT_FOR_ENTRY_SEC:
                earlier = _Removal(now, frozenset())
            if keys := (earlier.keys | before.get(entry, set())) - after.get(entry, set()):
                removals[entry] = _Removal(earlier.at if keys <= earlier.keys else now, keys)
        urls = {each.url for each in settings.webhooks}
        webhooks = self._webhooks | dict.fromkeys(self.loaded.webhooks, now)
        self._webhooks = {each: at for each, at in webhooks.items() if each.url not in urls}
        self.loaded, self._in_force, self._removals = settings, settings, removals

    def in_force(self, now: float) -> Settings:
        """With the webhooks that were left out, so that their events are kept for their return."""
        kept = [each for each, at in self._webhooks.items() if now - at < WAIT_FOR_ENTRY_SEC]
        if (webhooks := (*self.loaded.webhooks, *kept)) != self._in_force.webhooks:
            self._in_force = replace(self.loaded, webhooks=webhooks)
        return self._in_force

    def cutoff(
        self, target_id: str, action: str | None, identity_id: str | None, now: float
    ) -> float:
        """Work that was accepted before this time, and makes such a call, waits. 0 if none does."""
        is_unknown = self._is_unknown(target_id, action, identity_id)
        wait_sec = WAIT_FOR_ENTRY_SEC if is_unknown else WAIT_FOR_KEY_SEC
        entries = ("target", target_id), ("action", target_id, action), ("identity", identity_id)
        removals = (self._removals[each].at for each in entries if each in self._removals)
        if lost_at := max((at for at in removals if now - at < wait_sec), default=0):
            return now + wait_sec if is_unknown else lost_at
        # The file may have been half written as the service started.
        return self._started_at if is_unknown and now - self._started_at < wait_sec else 0

    def has_just_lost(self, kind: str, name: str | None, now: float) -> bool:
        removal = self._removals.get((kind, name))
        return (
            removal is not None and "id" in removal.keys and now - removal.at < WAIT_FOR_ENTRY_SEC
        )

    def may_lack_schedules(self, now: float) -> bool:
        removals = (each.at for entry, each in self._removals.items() if entry[0] == "schedule")
        return now - max(removals, default=self._started_at) < WAIT_FOR_ENTRY_SEC

    def _is_unknown(self, target_id: str, action: str | None, identity_id: str | None) -> bool:
        settings, target = self.loaded, self.loaded.targets_by_id.get(target_id)
        return (
            target is None
            or (target.actions is not None and action not in target.actions)
            or bool(settings.agents and identity_id and identity_id not in settings.identities)
        )


def _entries(settings: Settings) -> dict[_Entry, set[str]]:
    """All that lets work go on or shapes a call's request, and which of its keys are given."""

    def given(**keys: object) -> set[str]:
        return {"id", *(key for key, value in keys.items() if value)}

    entries: dict[_Entry, set[str]] = {("flow", each.id): given() for each in settings.flows}
    entries |= {("schedule", each.id): given() for each in settings.schedules}
    for identity in settings.agents:
        is_stated = not isinstance(identity.allowed_targets, OmittedList)
        entries["identity", identity.id] = given(allowed_targets=is_stated)
    for target in settings.targets:
        keys = given(
            secret=target.secret, proxy=target.proxy, oauth2=target.oauth2, ca_file=target.ca_file
        )
        entries["target", target.id] = keys | {f"headers.{name}" for name in target.headers}
        for name, action in (target.actions or {}).items():
            keys = given(path=action.path, method=action.method != "POST")
            keys |= given(encoding=action.encoding != "json")
            keys |= given(approval=approval_of(action), schema=action.params_schema)
            entries["action", target.id, name] = keys
    return entries
