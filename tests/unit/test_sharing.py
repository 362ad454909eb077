import hashlib

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from consistency.base.values.codec import encode
from consistency.storage.encoding import blobs as sharing
from consistency.storage.encoding.blobs import BlobSplitter, Digest, join, pack, unpack
from tests.support.holds import noise

leaves = st.one_of(
    st.none(),
    st.integers(),
    st.binary(max_size=4).map(lambda data: data * 90),
    st.builds(noise, st.integers(0, 3), st.sampled_from([2, 100, 126, 254, 600])),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.builds(lambda items, times: items * times, st.lists(inner), st.sampled_from([1, 9])),
        st.lists(inner).map(tuple),
        st.dictionaries(st.text(max_size=3) | st.integers(), inner),
    ),
    max_leaves=12,
)


class Thread:
    """Blobs kept as the tables keep them."""

    def __init__(self):
        self.blobs = {}

    def store(self, data):
        """Returns the value's pieces, and how many bytes they added."""
        cutter = BlobSplitter(set(self.blobs))
        pieces = cutter.cut(data)
        rows = [pack([each]) for each in (*cutter.new_blobs.values(), pieces)]
        *blobs, pieces = [unpack(row.data, b"".join(row.refs))[0] for row in rows]
        self.blobs.update(zip(cutter.new_blobs, blobs, strict=True))
        assert join(pieces, self.blobs) == data
        return pieces, sum(len(row.data) + 16 * len(row.refs) for row in rows)

    def depth(self, pieces):
        children = [self.blobs[piece] for piece in pieces if type(piece) is Digest]
        return 1 + max(map(self.depth, children), default=0)


@settings(max_examples=40)
@given(st.lists(values, max_size=3))
def test_values_that_share_a_thread_join_to_their_bytes(some):
    thread = Thread()
    stored = [(thread.store(data)[0], data) for data in map(encode, [*some, some])]

    assert all(join(pieces, thread.blobs) == data for pieces, data in stored)


@given(st.sampled_from([b"\x91", b"\xdc", b"\x83", b"\xc7\xff\x01\x92", b"\xc9"]), st.binary())
def test_bytes_that_only_look_like_a_container_join_too(start, rest):
    thread, data = Thread(), start + rest.ljust(300, b"\x91")
    assert join(thread.store(data)[0], thread.blobs) == data


@pytest.mark.parametrize("wrap", [list, tuple, lambda items: {"outer": {"items": items}}])
def test_grown_list_costs_only_its_new_item(wrap):
    thread, items = Thread(), [{"text": noise(n)} for n in range(520)]
    thread.store(encode(wrap(items[:500])))

    costs = [thread.store(encode(wrap(items[:count])))[1] for count in range(501, 521)]

    assert max(costs) < 1024 + 700


def test_edit_in_the_middle_costs_only_that_item():
    thread, items = Thread(), [noise(n) for n in range(600)]
    thread.store(encode(items))
    items[300] = noise("edited")

    assert thread.store(encode(items))[1] < 1024 + 800


@pytest.mark.parametrize(("count", "depth"), [(7, 2), (8, 3), (511, 4), (512, 5), (4096, 6)])
def test_depth_is_logarithmic(count, depth):
    thread = Thread()
    pieces, _ = thread.store(encode([f"{n:200}" for n in range(count)]))

    assert thread.depth(pieces) == depth


def nested(levels):
    value = noise(1, 100_000)
    for level in range(levels):
        value = [value, noise(level, 200)]
    return value


@pytest.mark.parametrize(
    "make",
    [lambda: list(range(10**6)), lambda: nested(120), lambda: "x" * 5_000_000],
    ids=["a million numbers", "deep nesting", "a 5 MB string"],
)
def test_work_is_proportional_to_size(monkeypatch, make):
    data, passed = encode(make()), []
    sha256, unpacker = hashlib.sha256, msgpack.Unpacker

    def hashing(content):
        passed.append(len(content))
        return sha256(content)

    def parsing(**sizes):
        passed.append(sizes["read_size"])
        return unpacker(**sizes)

    monkeypatch.setattr(hashlib, "sha256", hashing)
    monkeypatch.setattr(msgpack, "Unpacker", parsing)
    thread = Thread()
    _, cost = thread.store(data)

    assert sum(passed) <= 2 * sharing.DEEPEST_CUT * len(data)
    assert cost < 1.2 * len(data)
    assert len(thread.blobs) <= len(data) / sharing.SMALLEST_BLOB
