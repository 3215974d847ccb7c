"""The reshard plan against a brute-force map of every element. No MPI and no files."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcshard.checkpoint.plan import entries_of, plan_reads, stores_of
from hpcshard.sharding.layout import Tensor, owned_segments, plan_layout

PADDING = -1


def index_for(layout):
    stores = {
        name: SimpleNamespace(widths=[bucket.slice_length for bucket in buckets])
        for name, buckets in stores_of(layout).items()
    }
    return SimpleNamespace(
        parameters=entries_of(layout, 0), store_of=lambda entry: stores[entry.store]
    )


def labelled(layout, bucket):
    """A whole bucket in which each element says which of which tensor it is."""
    labels = np.full(bucket.length, PADDING)
    for s in bucket.segments:
        first = (int(layout.tensors[s.tensor].name) << 32) + s.start
        labels[s.offset : s.offset + s.length] = np.arange(first, first + s.length)
    return labels.reshape(layout.replicas, -1)


@st.composite
def layouts_of(draw, sizes):
    tensors = [
        Tensor(str(i), (size,), ("float32", "bfloat16")[i % 2], frozen=draw(st.booleans()))
        for i, size in enumerate(sizes)
    ]
    order = draw(st.permutations(tensors))
    return plan_layout(order, draw(st.integers(1, 7)), draw(st.integers(1, 30_000)))


@settings(max_examples=60)
@given(st.data(), st.lists(st.integers(0, 5000), min_size=1, max_size=8))
def test_every_element_comes_from_its_own_place_and_nothing_else_is_read(data, sizes):
    old, new = data.draw(layouts_of(sizes)), data.draw(layouts_of(sizes))
    files = {name: [labelled(old, b) for b in buckets] for name, buckets in stores_of(old).items()}
    for replica in range(new.replicas):
        for bucket, copies in plan_reads(index_for(old), new, replica):
            filled = np.full(bucket.slice_length, PADDING)
            for span, offset in copies:
                source = files[span.store][span.bucket][span.file][span.start :][: span.length]
                filled[offset : offset + span.length] = source
            assert np.array_equal(filled, labelled(new, bucket)[replica])
            assert sum(span.length for span, _ in copies) == np.sum(filled != PADDING)


def test_the_work_of_4096_to_3000_ranks_does_not_grow_with_ranks_times_tensors():
    sizes = np.random.default_rng(0).choice([4096, 1 << 20, 1 << 24], 10_000).tolist()
    tensors = [Tensor(str(i), (size,), "float32") for i, size in enumerate(sizes)]
    old, new = (plan_layout(tensors, ranks, 256 << 20) for ranks in (4096, 3000))
    index = index_for(old)
    assert sum(len(entry.pieces) for entry in index.parameters.values()) == len(tensors)
    spans = [span for _, copies in plan_reads(index, new, 1234) for span, _ in copies]
    assert len(spans) < 4 * len(new.buckets)
    owned = sum(segment.length for b in new.buckets for segment in owned_segments(b, 1234))
    assert sum(span.length for span in spans) == owned
