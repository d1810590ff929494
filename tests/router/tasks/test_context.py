"""Merging a handoff's changes into the context."""

import copy
import json

from hypothesis import given
from hypothesis import strategies as st

from agent_reach.protocol.context import check_context
from agent_reach_router.tasks import context

GROWING = ["key_facts", "source_links", "user_preferences", "already_done"]
values = st.sampled_from([0, 1, 1.0, True, None, "a", "b", [], {"k": 1}])
lists = st.lists(values, max_size=3)
text = st.sampled_from(["x", "y"])
updates = st.fixed_dictionaries(
    {},
    optional={
        "task_id": text,
        "goal": text,
        "current_state": text,
        "next_expected_steps": lists,
        "constraints": st.dictionaries(text, values),
        "collected": st.dictionaries(st.sampled_from([*GROWING, "blockers"]), lists),
        "approval_required": st.booleans(),
        "custom": values,
    },
)


def exact(items):
    """In Python, 1, 1.0 and True are equal. In JSON they are not."""
    return [json.dumps(each) for each in items]


@given(updates, st.lists(updates, max_size=5))
def test_nothing_is_lost_by_omission(callers, changes):
    after = context.start("t", callers)
    for update in changes:
        held, before = after, copy.deepcopy(after)
        after, _ = context.merge(held, update, callers)
        assert held == before
        check_context(after)
        assert after["task_id"] == "t"
        assert after["goal"] == callers.get("goal", update.get("goal", before["goal"]))
        asked = update.get("approval_required", False)
        assert after["approval_required"] == (before["approval_required"] or asked)
        for key in ("current_state", "next_expected_steps", "custom"):
            assert exact([after.get(key)]) == exact([update.get(key, before.get(key))])
        constraints = [each.get("constraints", {}) for each in (before, update, callers)]
        assert after["constraints"] == constraints[0] | constraints[1] | constraints[2]
        was, sent = before["collected"], update.get("collected", {})
        assert after["collected"]["blockers"] == sent.get("blockers", was["blockers"])
        for key in GROWING:
            old = exact(was[key])
            new = [each for each in dict.fromkeys(exact(sent.get(key, []))) if each not in old]
            assert exact(after["collected"][key]) == old + new


def test_the_change_says_what_was_added_replaced_and_refused():
    callers = {"current_state": "new", "constraints": {"max/day": 5}}
    update = {"current_state": "seen", "constraints": {"max/day": 9, "tone": "dry"}}
    assert context.merge(context.start("t", callers), update, callers)[1] == {
        "added": {"/constraints/tone": "dry"},
        "replaced": {"/current_state": {"old": "new", "new": "seen"}},
        "refused": {"/constraints/max~1day": 9},
    }
