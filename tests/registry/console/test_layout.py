from hypothesis import given
from hypothesis import strategies as st

from agent_reach_registry.console.layout import lay_out

NODES = range(8)
LINKS = st.lists(st.tuples(st.sampled_from(NODES), st.sampled_from(NODES)), max_size=16)


@given(LINKS)
def test_in_any_graph_boxes_stand_apart_and_within_the_drawing(links):
    layout = lay_out(NODES, links)
    (width, height), places = layout.box_size, list(layout.places.values())
    for index, (x, y) in enumerate(places):
        assert 0 < x < layout.width - width
        assert height / 2 < y < layout.height - height / 2
        assert all(abs(x - x2) > width or abs(y - y2) > height for x2, y2 in places[:index])
    assert len({curve.path for curve in layout.curves}) == len(links)


@given(LINKS)
def test_without_loops_work_flows_from_left_to_right(links):
    forward = [(source, to) for source, to in links if source > to]
    places = lay_out(NODES, forward).places
    assert all(places[source][0] < places[to][0] for source, to in forward)
