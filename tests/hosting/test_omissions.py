"""How long accepted work waits for what a reload has left out."""

import yaml

from agent_reach.server.omissions import WAIT_FOR_ENTRY_SEC, WAIT_FOR_KEY_SEC, Omissions
from agent_reach.server.settings_file import parse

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
