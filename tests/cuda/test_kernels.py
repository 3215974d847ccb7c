"""Each GPU kernel gives the bits of the CPU's, and writes nothing outside its arrays."""

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.core import exact
from hpcshard.core.dtypes import DTYPES, is_half, wide
from hpcshard.device.interface import BLOCK, Column, Operands
from hpcshard.device.select import bind_device
from hpcshard.sharding.rules import moments_of, update_rule_of
from support.gpu import ON_HARDWARE, to_gpu, to_host

every_dtype = pytest.mark.parametrize("dtype", list(DTYPES))


def any_bits(rng, count, dtype):
    """Subnormals, infinities and NaNs too."""
    return rng.integers(0, 256, count * DTYPES[dtype].itemsize, np.uint8).view(DTYPES[dtype])


def awkward(rng, count, dtype):
    """Ordinary values, among some at the edge of underflow and some zeros of either sign."""
    tiny = {"float64": 1e-308, "float16": 6e-5}.get(dtype, 1e-38)
    scales = rng.choice([1, 1, 1, 1e-3, tiny, tiny**0.5, 0], count)
    return (rng.standard_normal(count) * scales).astype(DTYPES[dtype])


def bits(array):
    """All NaNs count as one, since processors differ in the payloads that they pass on."""
    array = to_host(array)
    with np.errstate(invalid="ignore"):
        return np.where(array != array, 1, array.view(f"u{array.itemsize}"))


def compare(scenario, *arguments):
    """`scenario(device, put, rng, ...)` yields arrays, which must be alike on both devices."""
    results = [
        list(map(bits, scenario(bind_device(kind, 0), put, np.random.default_rng(0), *arguments)))
        for kind, put in (("cpu", np.copy), ("cuda", to_gpu))
    ]
    assert results[0]
    for expected, found in zip(*results, strict=True):
        np.testing.assert_array_equal(found, expected)


@every_dtype
def test_ordered_sum(ranks, dtype):
    def scenario(device, put, rng):
        cases = [(0, 1, 0), (1, 2, 0), (5003, 1, 0), (4096, 5, 0), (999, 3, 1), (300, 70, 0)]
        for size, count, shift in cases:
            for fresh, values in [(True, awkward), (False, awkward), (True, any_bits)]:
                terms = [put(values(rng, size + shift, dtype))[shift:] for _ in range(count)]
                out = put(awkward(rng, size + 9, wide(dtype)))
                device.ordered_sum(out[:size], terms, rng.random(count).tolist(), fresh=fresh)
                yield out

    ranks(1, compare, scenario)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_half_widens_and_every_rounding_case_narrows_as_in_numpy(ranks, dtype):
    def check():
        device = bind_device("cuda", 0)
        halves = np.arange(1 << 16, dtype=np.uint16).view(DTYPES[dtype])
        widened = device.empty(halves.size, DTYPES["float32"])
        device.ordered_sum(widened, [to_gpu(halves)], [1.0], fresh=True)
        exactly = halves.astype(np.float32)
        np.testing.assert_array_equal(bits(widened), bits(exactly))

        # Plain SGD from -0.0 stores the negated gradient: here, values on and around every tie.
        tie = 1 << (15 if dtype == "bfloat16" else 12)
        around = [exactly.view(np.uint32) + np.uint32(tie + step) for step in (-1, 0, 1)]
        small = np.arange(2048, dtype=np.float32) * np.float32(2.0**-25)
        values = np.concatenate([*(near.view(np.float32) for near in around), small])
        weights = to_gpu(np.full(values.size, -0.0, DTYPES[dtype]))
        master = device.zeros(values.size, values.dtype)
        blocks = device.zeros(values.size // BLOCK, np.dtype(np.int32))
        table = np.zeros((1, len(Column)))
        table[0, [Column.SCALE, Column.STEP_SIZE]] = -1, 1
        operands = Operands(weights, master, to_gpu(values), (), blocks)
        device.update("sgd", operands, blocks, to_gpu(table))
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(bits(weights), bits(values.astype(DTYPES[dtype])))

    ranks(1, check)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_block_norms(ranks, dtype):
    def scenario(device, put, rng):
        exponents = np.finfo(DTYPES[dtype])
        for blocks in (1, 31, 33, 600):
            # Blocks of every magnitude reach every bin, the subnormal and the overflowing too.
            scales = 2.0 ** rng.integers(exponents.minexp - 9, exponents.maxexp - 4, (blocks, 1))
            spread = (rng.standard_normal((blocks, BLOCK)) * scales).astype(dtype).reshape(-1)
            for values in (spread, awkward(rng, spread.size, dtype), any_bits(rng, BLOCK, dtype)):
                bins = put(rng.integers(0, 99, exact.BINS))
                device.add_squares(bins, put(values))
                yield bins

    ranks(1, compare, scenario)


RULES = {
    "adam": [hs.AdamW(0.1), hs.Adam(0.01, (0.5, 0.9), eps=1e-30, weight_decay=0.3)],
    "sgd": [hs.SGD(0.1, 0.9, 0.2, 0.01), hs.SGD(0.1), hs.SGD(0.1, 0.8, nesterov=True)],
    "amsgrad": [hs.AdamW(0.1, amsgrad=True), hs.Adam(0.01, (0.5, 0.6), amsgrad=True)],
    "load": [hs.Muon()],
    "store": [hs.Muon()],
}


@every_dtype
@pytest.mark.parametrize("formula", list(RULES))
def test_update(ranks, dtype, formula):
    def scenario(device, put, rng):
        rules, size = RULES[formula], 37 * BLOCK
        master = awkward(rng, size, wide(dtype))
        weights = master.astype(DTYPES[dtype])
        weights[::7] = 0.5  # Edited, so that the master no longer holds.
        weights, master = put(weights), put(master) if is_half(dtype) else None
        (names,) = moments_of(rules[:1]).values()
        moments = [put(abs(awkward(rng, size, wide(dtype)))) for _ in names]
        blocks = put(rng.integers(0, len(rules) + 1, size // BLOCK, np.int32))
        rows = put(np.array([-1, *range(len(rules))], np.int32))
        for updates in range(3):
            table = np.zeros((len(rules), len(Column)))
            for row, rule in zip(table, rules, strict=True):
                coefficients = update_rule_of(rule).coefficients(rule, rule.lr, updates)
                coefficients[Column.SCALE] = 0.3
                row[list(coefficients)] = list(coefficients.values())
            sums = put(awkward(rng, size, wide(dtype)))
            operands = Operands(weights, master, sums, tuple(moments), blocks)
            device.update(formula, operands, rows, put(table))
            yield from (array for array in (weights, master, sums, *moments) if array is not None)

    ranks(1, compare, scenario)


@every_dtype
def test_packing(ranks, dtype):
    def scenario(device, put, rng):
        def piece(size):
            return put(awkward(rng, size, dtype))

        pieces = [
            (0, piece(1).reshape(())),
            (BLOCK, piece(0)),
            (BLOCK, piece(3001)[1:]),
            (30 * BLOCK, piece(BLOCK)),
            (32 * BLOCK, piece(35).reshape(5, 7).T),
            (33 * BLOCK, piece(600)[::-2]),
        ]
        gaps = [(26 * BLOCK, 29 * BLOCK), (40 * BLOCK, 41 * BLOCK)]
        for arguments in [(pieces, gaps), ([], gaps), ([], []), *(([one],) for one in pieces)]:
            buffer = piece(42 * BLOCK)
            device.pack(buffer, *arguments)
            yield buffer
        device.fill_absent(buffer[3:1000])
        yield buffer

    ranks(1, compare, scenario)


@every_dtype
def test_copies_of_any_strides_and_types(ranks, dtype):
    def scenario(device, put, rng):
        values = any_bits(rng, 24, dtype).reshape(4, 6)
        for source in (values, values[::-1], put(values), put(values)[::-1], np.ones((4, 6))):
            for target in (put(values)[:], put(values).reshape(6, 4).T):
                device.assign(target, source)
                yield target
                yield device.flattened(target, copy=True)
                yield device.download(target)
                yield device.download(target, np.empty((6, 4), values.dtype).T)
        yield device.upload(values)
        pairs = device.upload(rng.random((3, 4)).view(np.complex128))
        yield device.flattened(pairs.T, copy=False).view(np.float64)
        yield from device.download_together([put(values)[0, :3], put(np.array(2.5))])

    ranks(1, compare, scenario)


def test_indices_past_32_bits(ranks):
    def check(size):
        device = bind_device("cuda", 0)
        halves = device.zeros(size + 1, DTYPES["float16"])
        device.fill_absent(halves[:size])
        assert to_host(halves[-3:]).view(np.uint16).tolist() == [0x8000, 0x8000, 0]

    # The mock would take minutes. There, without_gpu/test_compilation.py looks at the code.
    ranks(1, check, ((1 << 31) if ON_HARDWARE else 0) + 4096)


def nan_fills(device, put, rng, dtype):
    values = put(np.ones(3 * BLOCK, DTYPES[dtype]))
    device.fill_nan(values[BLOCK:-BLOCK])
    with np.errstate(invalid="ignore"):
        assert np.isnan(to_host(values).astype(float)).sum() == BLOCK
    yield values


@every_dtype
def test_fill_nan(ranks, dtype):
    ranks(1, compare, nan_fills, dtype)
