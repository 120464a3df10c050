from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from hpcopt.layout.buffers import BYTE, Buffer, arrange
from hpcopt.layout.spans import Span, cut, even_chunk, intersect, merge, share

quick = settings(derandomize=True, deadline=None, max_examples=100)
members = st.sets(st.integers(0, 40))


def elements(spans):
    return [element for span in spans for element in range(*span)]


def spans_of(numbers):
    return merge(Span(number, number + 1) for number in sorted(numbers))


@quick
@given(st.integers(0, 100), st.integers(1, 12))
def test_shares_are_level_and_cover_the_whole(total, parts):
    shares = [share(total, parts, index) for index in range(parts)]
    assert elements(shares) == list(range(total))
    assert shares[0].size - shares[-1].size in (0, 1)


@quick
@given(st.integers(1, 10**10), st.sampled_from([600, 1500, 1 << 22]), st.integers(1, 600))
def test_even_chunks_divide_and_are_unchanged_where_they_already_did(total, chunk, parts):
    even = even_chunk(total, chunk, parts)
    assert chunk / 2 < even <= chunk
    assert even == chunk if total <= chunk or chunk % parts == 0 else even % parts == 0


@quick
@given(members, members, st.integers(1, 5))
def test_spans_behave_like_sets(left, right, most):
    pieces = list(cut(spans_of(left), most))
    assert all(0 < piece.size <= most for piece in pieces)
    assert elements(intersect(pieces, spans_of(right))) == sorted(left & right)


@quick
@given(st.lists(st.tuples(st.integers(1, 999), st.sampled_from([None, "a", "b"])), min_size=1, max_size=8))
def test_buffers_overlap_only_across_phases(declared):
    buffers = [
        Buffer(str(i), (size,), BYTE, "scratch", phase=phase) for i, (size, phase) in enumerate(declared)
    ]
    placed = arrange(buffers)
    spans = {b: Span(0, b.nbytes).shifted(placed.offsets[b.name]) for b in buffers}
    assert 0 <= placed.totals["device"] - max(span.stop for span in spans.values()) < 256
    for one, other in combinations(buffers, 2):
        assert {one.phase, other.phase} == {"a", "b"} or not spans[one].overlap(spans[other]).size


def test_phases_share_memory():
    buffers = [Buffer(name, (size,), BYTE, "scratch", phase=name) for name, size in (("a", 512), ("b", 1024))]
    assert arrange([*buffers, Buffer("kept", (256,), BYTE, "weights")]).totals == {"device": 1280}
