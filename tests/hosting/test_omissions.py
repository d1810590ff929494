"""How long accepted work waits for what a reload has left out."""

import asyncio

import pytest
import yaml

from agent_reach_hosting.config import Config
from agent_reach_hosting.omissions import WAIT_FOR_ENTRY_SEC, WAIT_FOR_KEY_SEC, Omissions
from agent_reach_hosting.settings_file import load, parse
from agent_reach_hosting.truncation import ends_in_mid_entry
from tests.router.tasks.stage import until

TARGET = {"id": "t", "base_url": "http://127.0.0.1:1", "actions": {"a": {"path": "/a"}}}
HOOK = {"url": "http://127.0.0.1:1", "secret": "s"}
STARTED, ACCEPTED, EDITED = 1, 1000, 2000


def settings(*targets, **more):
    return parse(yaml.safe_dump({"targets": list(targets), **more}).encode(), "settings", {})


def after_edit(before, after):
    omissions = Omissions(before, STARTED)
    omissions.note(after, EDITED)
    return omissions


def waits(omissions, now, accepted_at=ACCEPTED):
    return accepted_at < omissions.cutoff("t", "a", None, now)


def test_a_target_is_waited_for_from_its_removal_however_many_reloads_follow():
    omissions = after_edit(settings(TARGET), settings())
    omissions.note(settings(), EDITED + 10)

    assert waits(omissions, EDITED + WAIT_FOR_ENTRY_SEC - 1, accepted_at=EDITED + 1)
    assert not waits(omissions, EDITED + WAIT_FOR_ENTRY_SEC)


def test_a_lost_key_delays_only_earlier_work_and_not_for_long():
    omissions = after_edit(settings(TARGET | {"secret": "s"}), settings(TARGET))

    assert waits(omissions, EDITED + WAIT_FOR_KEY_SEC - 1)
    assert not waits(omissions, EDITED + WAIT_FOR_KEY_SEC)
    assert not waits(omissions, EDITED + 2, accepted_at=EDITED + 1)


def test_what_is_changed_or_said_outright_delays_nothing():
    before = settings(TARGET | {"secret": "s", "rate_limit": "1/s"})

    assert not waits(
        after_edit(before, settings(TARGET | {"secret": "t", "enabled": False})), EDITED
    )


def test_work_from_before_a_start_waits_for_a_target_that_the_file_lacks():
    omissions = Omissions(settings(), EDITED)

    assert waits(omissions, EDITED + 1)
    assert not waits(omissions, EDITED + 2, accepted_at=EDITED + 1)
    assert not waits(omissions, EDITED + WAIT_FOR_ENTRY_SEC)


def test_events_are_kept_for_a_removed_webhook_only_for_a_while():
    omissions = after_edit(settings(webhooks=[HOOK]), settings())

    assert len(omissions.in_force(EDITED + WAIT_FOR_ENTRY_SEC - 1).webhooks) == 1
    assert omissions.in_force(EDITED + WAIT_FOR_ENTRY_SEC).webhooks == ()


def test_a_lost_approval_is_waited_for():
    guarded = TARGET | {"actions": {"a": {"path": "/a", "approval_required": True}}}
    assert waits(after_edit(settings(guarded), settings(TARGET)), EDITED + 1)


WHOLE = """\
agents:
  - id: ann
    token: ann
    may_use:
      - work
targets:
  - id: bank
    base_url: http://127.0.0.1:1
    actions:
      refund:
        path: /refunds
        approval_required: true
    redact: card
flows:
  - id: plan
    steps:
      - {id: one, tags: [work]}
      - {id: two, tags: [work]}
"""


def test_a_file_that_is_cut_anywhere_either_ends_in_mid_entry_or_has_only_whole_entries():
    lines, whole = WHOLE.splitlines(keepends=True), yaml.safe_load(WHOLE)
    for count in range(1, len(lines) + 1):
        part = "".join(lines[:count])
        is_whole = all(each in (None, whole[key]) for key, each in yaml.safe_load(part).items())
        assert ends_in_mid_entry(part.encode(), WHOLE.encode()) != is_whole, part


@pytest.mark.parametrize(("old", "new"), [("    redact: card\n", ""), ("two", "last")])
def test_other_edits_are_no_cut(old, new):
    assert not ends_in_mid_entry(WHOLE.replace(old, new).encode(), WHOLE.encode())


async def test_an_approval_that_was_cut_off_stays_until_a_reload_is_asked_for(tmp_path, caplog):
    (path := tmp_path / "server.yaml").write_text(WHOLE)
    config = Config(load(path), path, "token")
    watching = asyncio.create_task(config.keep_current())

    def needs_approval():
        return config.current.targets[0].actions["refund"].approval_required

    path.write_text(WHOLE[: WHOLE.index("        approval_required")])
    await until(lambda: "reload_postponed" in caplog.text)
    await asyncio.sleep(1.2)
    watching.cancel()

    assert needs_approval()
    await config.reload("SIGHUP")
    assert not needs_approval()
