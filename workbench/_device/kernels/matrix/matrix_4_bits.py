"""The products of 4-bit weights and a vector. matrix_4_bits.c describes their layouts."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from workbench._device.calls import Array
from workbench._device.fusion import FusedLayer
from workbench._device.kernels.matrix.entries import (
    NIBBLE_GAPS,
    Gaps,
    LiveWeights,
    bytes_of,
    four_bit_constants,
    halfword_pairs,
    hex_weights,
    matrix_of,
    words_of,
)
from workbench._device.kernels.matrix.products import DENSE_4_BITS, SPARSE_4_BITS, Product, Weights
from workbench._device.target import M0PLUS, M4
from workbench._graph.store import Ints
from workbench._quant.four_bit import nibble_pairs

_LONGEST_ROW = 2**17
"""For the products whose sums are up to 17 times too large on the way."""
_END_OF_ROW = 8
_GAPS_IN_WORDS = Gaps(15, least=0)


def _is_dense_possible(layer: FusedLayer) -> bool:
    return layer.node.groups == 1 and layer.constants.weights[0].size <= _LONGEST_ROW


def _rows_of_bytes(layer: FusedLayer, length: int, rows: Callable[[], Iterator[ArrayLike]]) -> Array:
    """The bias shift, and then each row followed by its constants. `length` counts the rows' own bytes."""

    def all_rows() -> Iterator[ArrayLike]:
        shift, constants = four_bit_constants(layer)
        yield shift
        yield from (np.append(row, bytes_of(word, 4)) for row, word in zip(rows(), constants, strict=True))

    return hex_weights(1, 1 + length + 4 * len(layer.constants.weights), all_rows)


def _blocks_of_words(layer: FusedLayer, words_per_block: int, words: Callable[[Ints], Ints]) -> Array:
    """The bias shift, and then the `words` of each four rows, followed by their constants. Zeros fill a last block."""
    matrix = matrix_of(layer)
    rows = len(matrix)

    def blocks() -> Iterator[ArrayLike]:
        shift, constants = four_bit_constants(layer)
        padded = np.pad(matrix.astype(np.int64), ((0, -rows % 4), (0, 0)))
        yield shift
        yield from (np.append(words(padded[n : n + 4]), constants[n : n + 4]) for n in range(0, rows, 4))

    return hex_weights(4, 1 + -(-rows // 4) * words_per_block + rows, blocks)


def _halfwords(layer: FusedLayer) -> Weights | None:
    rows, columns = matrix_of(layer).shape
    if not _is_dense_possible(layer) or columns <= 4:
        return None
    blocks = -(-rows // 4)
    steps = -(-columns // 4)

    def words(block: Ints) -> Ints:
        first, last = np.split(np.array([1, 16, 256, 4096]) @ block, [4 * steps - 4])
        quads = np.append(np.pad(last, (4 - len(last), 0)), first).reshape(-1, 4)
        return halfword_pairs(quads[:, :2], quads[:, 2:])

    counts = {"rows": rows, "blocks": blocks, "steps": blocks * steps, "rounds": blocks * -(-steps // 2)}
    return Weights(DENSE_4_BITS, _blocks_of_words(layer, 2 * steps, words), counts)


def _lanes(layer: FusedLayer) -> Weights | None:
    if not _is_dense_possible(layer):
        return None
    rows, columns = matrix_of(layer).shape
    blocks = -(-rows // 4)

    def words(block: Ints) -> Ints:
        plus_eight = np.pad(block + 8, ((0, 0), (columns % 2, 0)))
        return words_of(nibble_pairs(plus_eight[0::2], plus_eight[1::2]).reshape(2, -1, 2).transpose(1, 0, 2))

    counts = {
        "rows": rows,
        "columns": columns,
        "blocks": blocks,
        "block_columns": blocks * columns,
        "parts": blocks * -(-columns // 16),
    }
    return Weights(DENSE_4_BITS, _blocks_of_words(layer, -(-columns // 2), words), counts)


def _halves_of_rows(layer: FusedLayer) -> Weights | None:
    if not _is_dense_possible(layer):
        return None
    matrix = matrix_of(layer)
    rows, columns = matrix.shape
    half = -(-columns // 2)

    def nibbles() -> Iterator[Ints]:
        first, last = np.split(matrix.astype(np.int64), [columns // 2], axis=1)
        return iter(nibble_pairs(np.pad(first, ((0, 0), (0, columns % 2))), last))

    counts = {"rows": rows, "words": rows * (half // 4), "single_bytes": rows * (half % 4)}
    return Weights(DENSE_4_BITS, _rows_of_bytes(layer, rows * half, nibbles), counts)


def _entries_in_words(layer: FusedLayer) -> Weights | None:
    live = layer.analysis(LiveWeights)
    lengths = live.lengths(_GAPS_IN_WORDS)
    if lengths.max() > _LONGEST_ROW:
        return None
    later_words = (lengths + 1) // 4

    def words() -> Iterator[ArrayLike]:
        shift, constants = four_bit_constants(layer)
        yield shift
        for count, row, word in zip(later_words, live.entries(_GAPS_IN_WORDS), constants, strict=True):
            yield np.append(words_of([*bytes_of(count, 2), *nibble_pairs(*row.T)]), word)

    counts = {"rows": live.rows, "words": int(later_words.sum()), "rounds": int((later_words // 2).sum())}
    return Weights(SPARSE_4_BITS, hex_weights(4, 1 + counts["words"] + 2 * live.rows, words), counts)


def _entries(layer: FusedLayer) -> Weights:
    live = layer.analysis(LiveWeights)
    entries = int(live.lengths(NIBBLE_GAPS).sum())

    def rows() -> Iterator[Ints]:
        return (np.append(nibble_pairs(it[:, 1], it[:, 0] - 1), _END_OF_ROW) for it in live.entries(NIBBLE_GAPS))

    array = _rows_of_bytes(layer, entries + live.rows, rows)
    return Weights(SPARSE_4_BITS, array, {"rows": live.rows, "entries": entries})


PRODUCTS = (
    Product("matvec_dense_4_bits_halfwords", _halfwords, (M4,), is_four_bit=True),
    Product("matvec_dense_4_bits_lanes", _lanes, (M0PLUS,), is_four_bit=True),
    Product("matvec_dense_4_bits_small", _halves_of_rows, is_four_bit=True),
    Product("matvec_sparse_4_bits", _entries_in_words, is_four_bit=True),
    Product("matvec_sparse_4_bits_small", _entries, is_four_bit=True),
)
