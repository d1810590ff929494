import json

from hypothesis import given
from hypothesis import strategies as st

from agent_reach_cli.escapes import compact_json, exact_json

values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)


@given(values, st.integers(0, 80))
def test_json_on_the_screen_reads_back_the_same_and_hides_nothing(value, width):
    for text in (exact_json(value), compact_json(value, width)):
        assert repr(json.loads(text)) == repr(value)
        assert text.replace("\n", "").isprintable()


def test_letters_and_marks_that_draw_nothing_are_escaped_too():
    assert exact_json("é两\u3164\ufe01\U000e0100") == r'"é两\u3164\ufe01\udb40\udd00"'
