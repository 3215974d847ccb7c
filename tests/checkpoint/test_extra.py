"""`extra` comes back as it went in, or is refused when it is saved."""

import collections
import json
import math
import random

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcshard as hs
from hpcshard.core.values import decode, encode
from support import problem
from support.checkpoints import error_of, same_bits, saved, tree_of

KEYS = st.sampled_from(["$array", "$dict", "$tuple", "$float", "$pairs", "$", "", "a", 'é\n"'])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | KEYS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(KEYS | st.integers(), inner, max_size=2)
    ),
    max_leaves=8,
)


@given(VALUES)
def test_values_survive_strict_json(value):
    text = json.dumps(encode("extra", value, None), allow_nan=False)
    assert repr(decode(json.loads(text), None)) == repr(value)


def test_arrays_and_generators_states_reach_every_rank(ranks, tmp_path):
    arrays = {
        "strided": np.arange(24.0).reshape(2, 3, 4).T[::2],
        "empty": np.zeros((0, 2), np.int8),
        "no axes": np.array(True),
        "complex": np.array([1 + 2j], np.complex64),
        "bfloat16": np.array([1.5, math.nan], ml_dtypes.bfloat16),
        "float8": np.array([1.5], ml_dtypes.float8_e4m3fn),
        "text": np.array(["größe", "層"]),
        "bytes": np.array([b"ab"]),
        "times": np.array(["2020-02-29"], "datetime64[s]"),
        "scalar": np.float32(0.1),
    }
    plain = {
        "numpy": np.random.default_rng(1).bit_generator.state,
        "python": random.Random(1).getstate(),
        "best": math.inf,
        7: {0: b"\0\xff", "0": b""},
        "lone surrogate \ud800": collections.OrderedDict(a=[None]),
    }
    extra = {"nested": [arrays], "plain": plain, "swapped": np.arange(3, dtype=">i4")}
    ranks(2, lambda: saved(tmp_path, extra=extra))
    for found in ranks(3, lambda: hs.load(tmp_path, problem.build("mixed")[1])):
        assert found["plain"] == plain
        assert found["swapped"].tolist() == [0, 1, 2]
        for name, array in arrays.items():
            assert type(found["nested"][0][name]) is type(array)
            assert same_bits(found["nested"][0][name], array), name


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1, 2}, r"extra\['a'\]\[0\] is a set"),
        (bytearray(1), "is a bytearray"),
        (print, "is a builtin_function"),
        ({1.5: 2}, "has the key 1.5. Use strings or integers"),
        (np.array([None]), "dtype object"),
        (np.zeros(1, "i4,f4"), "array of dtype"),
        (np.ma.masked_array([1], [True]), "is a MaskedArray"),
        (cycle(), "contains itself"),
        pytest.param(10**5000, "more than 8192 bits", id="huge"),
    ],
)
def test_anything_else_is_refused(value, message):
    with pytest.raises(hs.HpcshardError, match=message):
        encode("extra", {"a": [value]}, None)


def test_a_refusal_reaches_every_rank_and_leaves_the_old_checkpoint(ranks, tmp_path):
    def refused():
        _, opt = problem.build()
        too_long = error_of(hs.save, tmp_path, opt, ["x" * (65 << 20)])
        return error_of(hs.save, tmp_path, opt, {"a": object()}), too_long

    ranks(2, saved, tmp_path)
    before = tree_of(tmp_path)
    for wrong_type, too_long in ranks(2, refused):
        assert "extra['a'] is a object" in wrong_type
        assert "the limit is 64" in too_long
    assert tree_of(tmp_path) == before
