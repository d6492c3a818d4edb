"""Each way that vectors lie over pixels gives the right answer, and stays inside its arrays."""

import ctypes
import math
import mmap
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.test_pooling import cases, check, slow_pool
from workbench import nn
from workbench._kernels.pooling.pool import SUMS
from workbench._ops.pool import tables_of
from workbench._pooling import arrays as pool_arrays
from workbench._pooling.variants import fastest_parts


def max_pool(*kernel, **options):
    return nn.MaxPool(kernel, **{"padding": (0,) * len(kernel), "dilation": (1,) * len(kernel)} | options)


# The pool, one sample's shape, and whether it goes in blocks forward and backward.
BLOCKS = [
    (max_pool(2, 2), (6, 32, 3), (True, True)),
    (nn.AvgPool((2, 2), padding=(0, 0)), (28, 28, 1), (True, True)),
    (max_pool(3, stride=(2,), dilation=(2,)), (23, 2), (True, False)),
    (nn.AdaptiveAvgPool((2, 2, 5)), (4, 2, 15, 4), (True, True)),
    (max_pool(2, stride=(1,), padding=(1,)), (1, 3), (False, False)),  # Both windows hold the one pixel.
    (max_pool(2, padding=(1,)), (75, 1), (True, True)),  # Both ends are left over.
    (max_pool(4, stride=(1,), padding=(1,)), (41, 5), (True, True)),
]


def example(pool, shape, batch):
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (batch, *shape)).astype(np.float32)
    return x, rng.normal(size=(batch, *pool.output_shape(shape))).astype(np.float32)


def large_example(pool, shape):
    return example(pool, shape, 2**17 // math.prod(shape) + 1)


@pytest.mark.slow
@pytest.mark.parametrize(("pool", "shape", "blocks"), BLOCKS, ids=str)
def test_narrow_pixels_in_blocks(pool, shape, blocks):
    x, grad = large_example(pool, shape)
    tables = tables_of(pool, shape)
    variants = [fastest_parts(SUMS, links, len(x), shape[-1])[0].variant for links in (tables.windows, tables.readers)]
    assert tuple(variant.block > 1 for variant in variants) == blocks
    check(pool, x, grad, *slow_pool(pool, x, grad))


@pytest.mark.parametrize(("pool", "shape"), [case[:2] for case in BLOCKS], ids=str)
def test_a_sample_gives_the_same_bits_alone_as_in_a_large_batch(pool, shape):
    x, grad = large_example(pool, shape)
    x[-9:] = np.random.default_rng(1).choice([np.nan, np.inf, -np.inf, 0.1, 0.7, 3.3, -0.0, 0.0], x[-9:].shape)

    def passes(x, grad):
        if isinstance(pool, nn.MaxPool):
            return pool.forward(x), *pool.forward(x, with_indices=True), pool.backward(grad, x.shape, x=x)
        return pool.forward(x), pool.backward(grad, x.shape)

    np.testing.assert_equal([part[-9:] for part in passes(x, grad)], list(passes(x[-9:], grad[-9:])))


def test_blocks_follow_an_index_outside_its_window_and_refuse_one_outside_the_input():
    pool, shape, _ = BLOCKS[0]
    x, grad = large_example(pool, shape)
    _, indices, expected = slow_pool(pool, x, grad)
    expected[5, *divmod(indices[5, 0, 0, 1], 32), 1] = 0
    expected[5, 0, 8, 1] += grad[5, 0, 0, 1]
    indices[5, 0, 0, 1] = 8  # The first pixel of the next block.
    np.testing.assert_allclose(pool.backward(grad, x.shape, indices=indices.astype(np.int32)), expected, atol=1e-6)
    indices[-1, -1, -1, -1] = 6 * 32
    with pytest.raises(ValueError, match=r"indices \(such as 192\)"):
        pool.backward(grad, x.shape, indices=indices.astype(np.int32))


@pytest.mark.slow
@settings(max_examples=300)
@given(cases(), st.integers(1, 6), st.booleans())
def test_a_table_of_blocks_says_the_same_as_the_table_of_pixels(case, width, backward):
    pool, x, _ = case
    tables = tables_of(pool, x.shape[1:])
    links = tables.readers if backward else tables.windows

    def window(links, position, shift=0):
        span = slice(*links.starts[position : position + 2])
        return (links.members[span] + shift).tolist(), links.weights[span].tolist()

    spelt_out = []
    for part, variant, targets in fastest_parts(SUMS, links, 10**6, width):
        for position, pixel in np.ndindex(len(part.starts) - 1, variant.block):
            target = position if targets is None else int(targets[position])
            spelt_out.append((target + pixel, window(part, position, pixel // variant.repeat * variant.stride)))
    assert sorted(spelt_out) == [(position, window(links, position)) for position in range(len(links.starts) - 1)]


@pytest.mark.parametrize("width", [9, 34, 89])
def test_vectors_that_overlap_count_a_gradient_once(width):
    """Or a stray index would go unnoticed, since the count of those that reached their argmax would be full."""
    pool = max_pool(2)
    stray = np.zeros((1, 4, width), np.int32)
    stray[0] = 2 * np.arange(4)[:, None]
    stray[0, 3, : -width % 8] = 0
    expected = np.zeros((1, 8, width))
    np.add.at(expected[0], (stray[0], np.arange(width)), 1)
    np.testing.assert_array_equal(pool.backward(np.ones(stray.shape), expected.shape, indices=stray), expected)


def beside_a_wall(shape, dtype, at_end):
    """An array that touches a page whose use ends the process."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    page = mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for wall in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + wall), ctypes.c_size_t(page), 0) == 0
    return np.ndarray(shape, dtype, memory, page + (room - size) * at_end)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_is_read_or_written_out_of_bounds(monkeypatch, at_end):
    def walled(array):
        copy = beside_a_wall(array.shape, array.dtype, at_end)
        copy[...] = array
        return copy

    monkeypatch.setattr(pool_arrays, "empty", lambda *shape, dtype=np.float32: beside_a_wall(shape, dtype, at_end))
    examples = [(pool, *large_example(pool, shape)) for pool, shape, _ in BLOCKS]
    for width in (1, 2, 3, 4, 7, 8, 32, 40, 47, 64, 70, 128):
        for pool in (max_pool(3, 3, stride=(2, 2), padding=(1, 1)), nn.AdaptiveAvgPool((2, 1))):
            examples.append((pool, *example(pool, (5, 5, width), 2)))
    for pool, x, grad in examples:
        check(pool, walled(x), walled(grad), *slow_pool(pool, x, grad))
