import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach_registry import sign_outs


@given(st.lists(st.lists(st.integers(0, 50_000), max_size=4), max_size=6), st.integers(0, 60_000))
def test_the_table_is_bounded_and_yet_no_ended_session_comes_back(batches, now):
    table, ended = {}, {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sign_outs, "_MAX_SIGN_OUTS", 3)
        for number, batch in enumerate(batches):
            news = {f"{number}-{index}": began_at for index, began_at in enumerate(batch)}
            table, ended = sign_outs.merged(table, news, now), ended | news
        assert len(table) <= 3
        for session_id, began_at in ended.items():
            has_expired = began_at + sign_outs.SESSION_SEC < now
            assert has_expired or sign_outs.has_ended(session_id, began_at, table)
        assert not sign_outs.has_ended("new", 50_001, table)
