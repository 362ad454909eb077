from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from portal.admin.graphs.picture import draw

NODES = ("a", "bb", "a_rather_long_name", "d", "e", "f")
EDGES = st.lists(
    st.tuples(st.sampled_from(["__start__", *NODES]), st.sampled_from([*NODES, "__end__"])),
    unique=True,
    max_size=16,
)


@settings(max_examples=200)
@given(EDGES)
def test_any_graph_is_drawn_whole_with_its_start_on_top_and_no_boxes_overlapping(edges):
    picture = draw(NODES, tuple((*edge, False) for edge in edges))

    start, *others = picture.boxes
    assert {box.name for box in others} >= set(NODES)
    assert [(arrow.source, arrow.target) for arrow in picture.arrows] == edges
    assert all(start.y < box.y < picture.height for box in others)
    assert all(0 <= box.left - picture.left <= picture.width - box.width for box in picture.boxes)
    for one, other in combinations(picture.boxes, 2):
        assert one.y != other.y or abs(one.x - other.x) > (one.width + other.width) / 2
