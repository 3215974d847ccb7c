"""The plans of files, and of reads against a map of every element. No MPI and no files."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcshard.checkpoint.plan import (
    Source,
    entries_of,
    plan_parts,
    plan_reads,
    shapes_of,
    stores_of,
)
from hpcshard.checkpoint.writer import StoreShape
from hpcshard.core.dtypes import DTYPES
from hpcshard.sharding.layout import LARGEST_DEFAULT_BUCKET, Tensor, owned_segments, plan_layout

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


def sources_for(megabytes, ranks, stages=1, dtype="float32", mixed=False):
    """Of 256 equal tensors. If `mixed`, they are under Adam, under Muon and frozen in turn."""
    size, replicas = megabytes * 10**6 // DTYPES[dtype].itemsize // 256, ranks // stages
    rules = [("adam", "whole", "adam", "")[i % 4 * mixed] for i in range(256 // stages)]
    tensors = [Tensor(str(i), (size,), dtype, not rule, rule=rule) for i, rule in enumerate(rules)]
    layout = plan_layout(tensors, replicas, LARGEST_DEFAULT_BUCKET)

    def slots(bucket):
        rule = layout.first_tensor(bucket).rule
        names = ["master"] * (dtype != "float32") + ["exp_avg", "exp_avg_sq"] * (rule == "adam")
        return {"weight": dtype} | dict.fromkeys(names if rule else (), "float32")

    def whole(name, rank, widths):
        return Source(name, (rank,), (StoreShape("float32", widths, (("weight", "float32"),)),))

    sources = []
    for stage in range(stages):
        holders = tuple(range(stage * replicas, (stage + 1) * replicas))
        sources += [Source(n, holders, s) for n, s in shapes_of(layout, stage, slots).items()]
        sources.append(whole(f"arrays{stage}", holders[0], (100,)))
        sources += [whole(f"state{r}", r, (size,)) for r in holders[: rules.count("whole")]]
    return sources


def files_of(sources, ranks, nodes):
    """Each file's writer and slices. Checks what must hold of any plan."""
    files = [
        (writer, [(s, rank) for s in plan.sources for rank in s.ranks_in(n, len(plan.writers))])
        for plan in plan_parts(sources, [str(rank * nodes // ranks) for rank in range(ranks)])
        for n, writer in enumerate(plan.writers)
    ]
    saved = Counter((source.name, rank) for _, slices in files for source, rank in slices)
    assert saved == Counter((source.name, rank) for source in sources for rank in source.ranks)
    for writer, slices in files:
        assert writer in [rank for _, rank in slices]
        assert len({source.kind for source, _ in slices}) == 1
        assert len(slices) == 1 or sum(source.slice_bytes for source, _ in slices) <= 256 << 20
    return files


@pytest.mark.parametrize("stages", [1, 2, 8, 64])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mixed", [False, True])
def test_1024_ranks_save_100_mb_in_at_most_16_files(stages, dtype, mixed):
    sources = sources_for(100, 1024, stages, dtype, mixed)
    for nodes in (4, 8, 128, 1024):
        assert len(files_of(sources, 1024, nodes)) + 1 <= 16  # With the index.


@pytest.mark.parametrize(
    ("megabytes", "ranks", "nodes"), [(268, 3, 1), (100, 16, 1), (10**5, 64, 8)]
)
def test_ranks_with_large_shares_write_their_own(megabytes, ranks, nodes):
    (source, _) = sources_for(megabytes, ranks)
    assert files_of([source], ranks, nodes) == [(rank, [(source, rank)]) for rank in range(ranks)]


def test_nodes_bound_the_files_and_take_turns_to_write():
    assert len(files_of(sources_for(500, 128), 128, 1)) <= 17
    source = sources_for(4000, 1024)[0]
    by_team = sorted(source.ranks, key=lambda rank: rank % 128)  # As slices are dealt to 8 nodes.
    files = files_of([Source(source.name, tuple(by_team), source.stores)], 1024, 8)
    load = Counter(writer // 128 for writer, _ in files)
    assert len(load) == 8 and max(load.values()) - min(load.values()) <= 1 and len(files) < 50
