"""The products of 4-bit weights and a tile of several pixels, in tiles_4_bits_m4.c and tiles_4_bits_m0.c."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from workbench._device.fusion import FusedLayer
from workbench._device.kernels.convolution.tiles import EIGHT_PIXELS, TWO_PIXELS, PairedLayout, Tile
from workbench._device.kernels.matrix.entries import (
    LONGEST_ROW,
    NIBBLE_GAPS,
    LiveWeights,
    bytes_of,
    four_bit_constants,
    halfword_pairs,
    hex_weights,
    matrix_of,
)
from workbench._device.kernels.matrix.products import DENSE_4_BITS, SPARSE_4_BITS, Product, Weights
from workbench._device.target import M0PLUS, M4
from workbench._graph.store import Ints
from workbench._quant.formats import LARGEST_PAIRED_ROW
from workbench._quant.four_bit import INT4_MAX, nibble_pairs

_MARK = 0x80
_PRODUCTS_PER_HALFWORD = 36


def _entry_bytes(row: Ints) -> Ints:
    gaps, weights = row.T
    return nibble_pairs(gaps - 1, weights)


def _dense_m4(layer: FusedLayer) -> Weights | None:
    layout = layer.analysis(PairedLayout)
    if not layout.is_possible or layout.pairs > LONGEST_ROW:
        return None

    def items() -> Iterator[ArrayLike]:
        shift, constants = four_bit_constants(layer)
        yield shift
        for group, rows in layout.groups():
            if len(rows) == 4:
                words = halfword_pairs(*(np.array([1, 16, 256, 4096]) @ rows).reshape(-1, 2).T)
            else:
                nibbles = halfword_pairs(*(np.array([1, 256]) @ (rows & 15)).reshape(-1, 2).T)
                nibbles = np.pad(nibbles, (layout.pairs % 2, 0))
                words = nibbles[0::2] | nibbles[1::2] << 4
            yield np.append(words, constants[group])

    length = 1 + layout.fours * (layout.pairs + 4) + layout.twos * (-(-layout.pairs // 2) + 2)
    return Weights(DENSE_4_BITS, hex_weights(4, length, items), layout.counts)


def _sparse_m4(layer: FusedLayer) -> Weights | None:
    live = layer.analysis(LiveWeights)
    lengths = live.lengths(NIBBLE_GAPS)
    if INT4_MAX * lengths.max() > LARGEST_PAIRED_ROW:
        return None

    def items() -> Iterator[ArrayLike]:
        shift, constants = four_bit_constants(layer)
        words = [shift, *constants.tolist()]
        for word, row in zip(words, live.entries(NIBBLE_GAPS), strict=False):
            yield [_MARK + 8 - (len(row) - 1) % 8, *bytes_of(word, 4), *_entry_bytes(row)]
        yield [_MARK, *bytes_of(words[-1], 4), _MARK]

    entries = int(lengths.sum())
    counts = {"rows": len(lengths), "entries": entries, "rounds": int(((lengths - 1) // 8).sum())}
    return Weights(SPARSE_4_BITS, hex_weights(1, entries + 5 * len(lengths) + 6, items), counts)


def _dense_m0(layer: FusedLayer) -> Weights | None:
    if layer.node.groups > 1:
        return None
    matrix = matrix_of(layer)
    rows = len(matrix)
    pairs = -(-matrix.shape[1] // 2)

    def items() -> Iterator[ArrayLike]:
        shift, constants = four_bit_constants(layer)
        nibbles = np.pad(matrix.astype(np.int64), ((0, 0), (0, matrix.shape[1] % 2)))
        yield shift
        for word, row in zip(constants.tolist(), nibbles, strict=True):
            yield [*bytes_of(word, 4), *nibble_pairs(row[0::2], row[1::2])]

    counts = {"rows": rows, "bytes": rows * pairs, "parts": rows * -(-2 * pairs // _PRODUCTS_PER_HALFWORD)}
    return Weights(DENSE_4_BITS, hex_weights(1, 1 + rows * (4 + pairs), items), counts)


def _sparse_m0(layer: FusedLayer) -> Weights | None:
    live = layer.analysis(LiveWeights)
    lengths = live.lengths(NIBBLE_GAPS)
    if lengths.max() > LONGEST_ROW:
        return None

    def items() -> Iterator[ArrayLike]:
        shift, constants = four_bit_constants(layer)
        yield shift
        for word, row in zip(constants.tolist(), live.entries(NIBBLE_GAPS), strict=True):
            yield [*bytes_of(word, 4), *bytes_of(len(row), 2), *_entry_bytes(row)]

    entries = int(lengths.sum())
    counts = {"rows": len(lengths), "bytes": entries, "parts": int((-(-lengths // _PRODUCTS_PER_HALFWORD)).sum())}
    return Weights(SPARSE_4_BITS, hex_weights(1, 1 + entries + 6 * len(lengths), items), counts)


_EIGHT_PIXELS_M0 = Tile("conv_8_pixels_4_bits_m0", 8, 16, pools=(2, 4, 8), spare_columns=1)

FOUR_BIT_TILE_PRODUCTS = (
    (TWO_PIXELS, Product("matmul_2_pixels_dense_4_bits", _dense_m4, (M4,), is_four_bit=True)),
    (EIGHT_PIXELS, Product("matmul_8_pixels_sparse_4_bits", _sparse_m4, (M4,), is_four_bit=True)),
    (_EIGHT_PIXELS_M0, Product("matmul_8_pixels_dense_4_bits_m0", _dense_m0, (M0PLUS,), is_four_bit=True)),
    (_EIGHT_PIXELS_M0, Product("matmul_8_pixels_sparse_4_bits_m0", _sparse_m0, (M0PLUS,), is_four_bit=True)),
)
