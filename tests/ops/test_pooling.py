import itertools
import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from workbench import nn

NAN, INF = math.nan, math.inf


def signal(*values):
    return np.array(values, np.float32).reshape(1, -1, 1)


@pytest.mark.parametrize(
    ("pool", "x", "expected"),
    [
        (nn.MaxPool(2, stride=2, padding=1, ceil_mode=True), [1, 2, 3, 4, 5], [1, 3, 5]),
        (nn.AvgPool(2, stride=2, ceil_mode=True), [1, 2, 3, 4, 5], [1.5, 3.5, 5]),
        (nn.AvgPool(3, stride=1, padding=1), [1, 1, 1], [2 / 3, 1, 2 / 3]),
        (nn.AvgPool(3, stride=1, padding=1, count_include_pad=False), [1, 1, 1], [1, 1, 1]),
        (nn.MaxPool(2, stride=2, padding=1), [-1, -2], [-1, -2]),
        (nn.AdaptiveAvgPool(3), [1, 2], [1, 1.5, 2]),
    ],
)
def test_worked_examples(pool, x, expected):
    np.testing.assert_allclose(pool.forward(signal(*x)).ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize(("x", "value", "index"), [([7, 7], 7, 0), ([-INF, -INF], -INF, 0), ([1, NAN, 5, NAN], NAN, 3)])
def test_ties_infinity_and_nan(x, value, index):
    y, indices = nn.MaxPool(len(x)).forward(signal(*x), with_indices=True)
    np.testing.assert_equal((y.item(), indices.item(), indices.dtype), (value, index, np.int32))


@st.composite
def cases(draw):
    rank = draw(st.integers(1, 3))

    def sizes(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    kernel = sizes(1, 4)
    padding = tuple(draw(st.integers(0, size // 2)) for size in kernel)
    options = {
        "stride": draw(st.sampled_from([None, sizes(1, 4)])),
        "padding": padding,
        "ceil_mode": draw(st.booleans()),
    }
    pools = [
        nn.MaxPool(kernel, dilation=sizes(1, 2), **options),
        nn.AvgPool(kernel, count_include_pad=draw(st.booleans()), **options),
        nn.AdaptiveAvgPool(sizes(1, 6)),
    ]
    pool, shape = (
        draw(st.sampled_from(pools)),
        (*sizes(1, 18 // rank), draw(st.sampled_from([1, 2, 3, 4, 7, 8, 32, 40, 47, 64, 70, 96, 128]))),
    )
    try:
        output_shape = pool.output_shape(shape)
    except ValueError:
        assume(False)
    rng, batch = np.random.default_rng(draw(st.integers(0, 99))), draw(st.integers(1, 3))
    x = rng.integers(-9, 9, (batch, *shape)).astype(np.float32)  # Few values, so many ties.
    return pool, x, rng.normal(size=(batch, *output_shape)).astype(np.float32)


def window(pool, axis, size, outputs, place):
    """The input positions of one window along one axis, and how many places its mean counts."""
    if isinstance(pool, nn.AdaptiveAvgPool):
        inside = list(range(math.floor(place * size / outputs), math.ceil((place + 1) * size / outputs)))
        return inside, len(inside)
    start = place * (pool.stride or pool.kernel_size)[axis] - pool.padding[axis]
    dilation = pool.dilation[axis] if isinstance(pool, nn.MaxPool) else 1
    taps = [start + tap * dilation for tap in range(pool.kernel_size[axis])]
    inside = [tap for tap in taps if 0 <= tap < size]
    padded = [tap for tap in taps if tap < size + pool.padding[axis]]
    return inside, len(padded if getattr(pool, "count_include_pad", False) else inside)


def slow_pool(pool, x, grad):
    sizes, outputs = x.shape[1:-1], grad.shape[1:-1]
    y, indices, dx = np.zeros(grad.shape), np.zeros(grad.shape, int), np.zeros(x.shape)
    for place in np.ndindex(outputs):
        axes = [window(pool, axis, *sides) for axis, sides in enumerate(zip(sizes, outputs, place, strict=True))]
        members, volume = list(itertools.product(*(inside for inside, _ in axes))), math.prod(n for _, n in axes)
        values = np.array([x[:, *member] for member in members])
        is_max = isinstance(pool, nn.MaxPool)
        y[:, *place] = values.max(axis=0) if is_max else values.sum(axis=0) / volume
        indices[:, *place] = np.array([np.ravel_multi_index(member, sizes) for member in members])[
            values.argmax(axis=0)
        ]
        for number, member in enumerate(members):
            dx[:, *member] += grad[:, *place] * (values.argmax(axis=0) == number if is_max else 1 / volume)
    return y, indices, dx


def check(pool, x, grad, y, indices, dx):
    np.testing.assert_allclose(pool.forward(x), y, atol=1e-5)
    if isinstance(pool, nn.MaxPool):
        np.testing.assert_equal(pool.forward(x, with_indices=True), (y, indices))
        np.testing.assert_allclose(pool.backward(grad, x.shape, indices=indices), dx, atol=1e-5)
        np.testing.assert_allclose(pool.backward(grad, x.shape, x=x), dx, atol=1e-5)
    else:
        np.testing.assert_allclose(pool.backward(grad, x.shape), dx, atol=1e-5)


@pytest.mark.slow
@settings(max_examples=200)
@given(cases())
def test_against_a_slow_loop(case):
    check(*case, *slow_pool(*case))


@pytest.mark.slow
def test_against_pytorch():
    from tests.reference import torch, torch_pool

    @settings(max_examples=200)
    @given(cases())
    def agrees(case):
        pool, x, grad = case
        # PyTorch's 3D average refuses an input smaller than the kernel, even if padding makes up for it.
        assume(not (isinstance(pool, nn.AvgPool) and x.ndim == 5 and np.less(x.shape[1:-1], pool.kernel_size).any()))
        source = torch.tensor(x, dtype=torch.float64, requires_grad=True)
        first = source.movedim(-1, 1).contiguous()
        y = torch_pool(pool, first).movedim(1, -1)
        y.backward(torch.tensor(grad, dtype=torch.float64))
        is_max = isinstance(pool, nn.MaxPool)
        indices = torch_pool(pool, first, return_indices=True)[1].movedim(1, -1).numpy() if is_max else None
        check(pool, x, grad, y.detach().numpy(), indices, source.grad.numpy())

    agrees()


@pytest.mark.parametrize(
    "pool", [nn.MaxPool((3, 2), padding=(1, 0), dilation=(1, 1)), nn.AdaptiveAvgPool((5, 7))], ids=repr
)
@pytest.mark.parametrize("channels", [3, 45, 128])
def test_arrays_large_enough_for_threads_in_any_layout(pool, channels):
    rng = np.random.default_rng(0)
    x = np.asfortranarray(rng.integers(-99, 99, (7, 80, 37, channels)))[:, ::2]
    grad = rng.normal(size=(7, *pool.output_shape(x.shape[1:])))
    x.flags.writeable = False
    check(pool, x, grad, *slow_pool(pool, x, grad))


def test_an_empty_batch_gives_an_empty_result():
    x, grad = np.zeros((0, 4, 4, 3)), np.zeros((0, 2, 2, 3))
    assert [part.shape for part in nn.MaxPool(2).forward(x, with_indices=True)] == [grad.shape] * 2
    assert nn.MaxPool(2).backward(grad, x.shape, x=x).shape == nn.AvgPool(2).backward(grad, x.shape).shape == x.shape
    assert nn.AdaptiveAvgPool(2).forward(x).shape == grad.shape


@pytest.mark.parametrize("channels", [1, 32])
def test_indices_are_followed_anywhere_in_range_and_refused_beyond(channels):
    grad, shape = np.tile(signal(1, 2), channels), (1, 4, channels)
    indices = np.zeros(grad.shape, np.int32)
    np.testing.assert_equal(nn.MaxPool(2).backward(grad, shape, indices=indices), np.tile(signal(3, 0, 0, 0), channels))
    indices[0, 1, -1] = 2**31 - 1
    with pytest.raises(ValueError, match=r"indices .* from 0 to 3"):
        nn.MaxPool(2).backward(grad, shape, indices=indices)


def max_backward(indices):
    return nn.MaxPool(2).backward(signal(1, 1), (1, 4, 1), indices=np.reshape(indices, (1, -1, 1)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.MaxPool(5).forward(signal(1, 2)), ValueError, r"MaxPool\(5\).*must fit in the padded input"),
        (lambda: nn.MaxPool(2, padding=1, dilation=3).forward(signal(1, 2)), ValueError, "dilation.*every window"),
        (lambda: nn.AvgPool(2).forward(np.ones((4, 4))), ValueError, r"AvgPool\(2\).*x.*1 to 3 spatial axes"),
        (lambda: nn.AvgPool((2, 2)).forward(signal(1, 2)), ValueError, "kernel_size"),
        (lambda: nn.AdaptiveAvgPool(1).forward(np.ones((1, 0, 1))), ValueError, r"shape of x \(0\)"),
        (lambda: nn.AdaptiveAvgPool(10**5).forward(np.ones((1, 1, 1, 1))), ValueError, "int32"),
        (lambda: nn.AvgPool(2).forward([[["a"]]]), TypeError, "x .*real numbers"),
        (lambda: nn.AvgPool(2).backward(signal(1), (1, 4, 1)), ValueError, r"grad.*\(1, 2, 1\)"),
        (lambda: nn.AvgPool(2).backward(signal(1, 1), (4, 1)), ValueError, "input_shape.*batch"),
        (lambda: nn.MaxPool(2).backward(signal(1, 1), (1, 4, 1)), ValueError, "needs indices= .* or x="),
        (lambda: nn.MaxPool(2).backward(signal(1, 1), (1, 4, 1), x=signal(1, 1)), ValueError, "x .*input_shape"),
        (lambda: max_backward([0, 4]), ValueError, r"indices \(such as 4\) must be from 0 to 3"),
        (lambda: max_backward(np.int32([-1, 2])), ValueError, r"indices \(such as -1\)"),
        (lambda: max_backward([0, 2**32 + 2]), ValueError, "indices .* from 0 to 3"),
        (lambda: max_backward(np.int32([0, 4])), ValueError, r"indices \(such as 4\)"),
        (lambda: max_backward([0]), ValueError, r"indices \(shape"),
        (lambda: max_backward([0.0, 2.0]), TypeError, "indices .*integers"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
