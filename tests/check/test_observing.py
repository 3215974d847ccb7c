"""What the ranks of a check write down, and where they are placed."""

import itertools
import types

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hpcshard.check.launches import spread
from hpcshard.device.interface import BLOCK
from hpcshard.launch.placement import Host
from hpcshard.training.observer import checksum_at
from hpcshard.training.variables import script_variables

WIDTHS = st.sampled_from([np.uint16, np.uint32, np.uint64])


def words_of(kind, count):
    return np.random.default_rng(count).integers(np.iinfo(kind).max, size=count, dtype=kind)


@given(WIDTHS, st.integers(1, 1000), st.sets(st.integers(1, 7)))
def test_a_checksum_is_the_same_however_the_tensor_is_sliced(kind, count, blocks):
    words = words_of(kind, count)
    edges = [0, *sorted(block * BLOCK for block in blocks if block * BLOCK < count), count]
    parts = (checksum_at(start, words[start:stop]) for start, stop in itertools.pairwise(edges))
    assert sum(parts) % 2**64 == checksum_at(0, words)


@given(WIDTHS, st.sets(st.integers(0, 299), min_size=1, max_size=4), st.integers(0, 15))
def test_a_checksum_shows_changed_bits_and_moved_blocks(kind, places, from_top):
    words = words_of(kind, 300)
    changed = words.copy()
    changed[list(places)] ^= kind(1 << 8 * words.itemsize - 1 - from_top)
    moved = np.concatenate([words[BLOCK : 2 * BLOCK], words[:BLOCK], words[2 * BLOCK :]])
    assert len({checksum_at(0, one) for one in (words, changed, moved)}) == 3


class Hostile:
    def __getattribute__(self, name):
        raise AssertionError("no code of the script's may run")


class Tally:
    def __init__(self):
        self.count, self.itself = 1, self


def test_the_scripts_variables_are_found_by_their_paths():
    held = {
        "tally": Tally(),
        "library": types.SimpleNamespace(hits=3, shadow=[np.ones((300, 40))]),
        "data": np.zeros(10_000),
        "hostile": Hostile(),
        "rng": np.random.default_rng(0),
    }

    def look():
        found = script_variables([(300, 40), (40,)])
        return {(k, n): v for k in found for n, v in found[k].items() if n.startswith("held.")}

    before = look()
    assert set(before) == {
        ("variables", "held.tally.count"),
        ("copies", "held.library.shadow.0"),
        ("generators", "held.rng"),
    }
    assert look() == before
    held["tally"].count += 1
    held["library"].shadow[0] *= 0.999
    held["rng"].random()
    assert not look().items() & before.items()


def test_ranks_are_spread_over_the_hosts_and_may_outnumber_their_slots():
    hosts = [Host("a", 1), Host("b", 4), Host("c", 4)]
    slots = [[host.slots for host in spread(ranks, hosts)] for ranks in (1, 3, 6, 11)]
    assert slots == [[1], [1, 1, 1], [1, 3, 2], [2, 5, 4]]
