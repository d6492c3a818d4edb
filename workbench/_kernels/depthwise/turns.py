"""What both directions share: their arguments, each channel's working space, and the loop over blocks and channels."""

from collections.abc import Callable
from typing import NamedTuple

from workbench._kernels.depthwise.products import LINK_LENGTH, TAP_BYTES, TAP_SUMS
from workbench._kernels.layers.activations import IDENTITY
from workbench._kernels.layers.rows import PAIR_BYTES, clear, row_at, sums_at
from workbench._kernels.runtime.jit import inlined
from workbench._kernels.runtime.memory import Address, floats, int32s, split_range
from workbench._kernels.runtime.processor import HAS_AVX512, REGISTER, ROW_BYTES
from workbench._kernels.simd.shuffles import reduce_sum
from workbench._kernels.simd.vectors import full, load, store

# A channel's space has these, and then its ring.
PAIR = 0
BIAS_SUMS = PAIR_BYTES
ZEROS = ROW_BYTES
TAPS = ZEROS + ROW_BYTES
_BLOCKS_PER_SUBTOTAL = 128
SOON = 2 if HAS_AVX512 else 1
"""The turns by which a row is prefetched. Earlier, it could leave the first-level cache again."""
LATER = 2 * SOON
"""The turns that pass while a row comes from main memory."""


class Depthwise(NamedTuple):
    """The arguments of both directions. A task is a shard of whole tiles, and one of `parts` ranges of channels.

    Forward, the blocks are the output's, and the ring holds the input. Backward, they are the input's, and the ring
    holds the output's gradient.
    """

    tiles: int
    channels: int
    parts: int
    group: int  # the channels that take turns
    input_positions: int
    output_positions: int
    taps: int
    scratch: Address  # for each task and each channel of a group: its space
    space_bytes: int
    ring: int  # its offset in a space
    ring_rows: int  # a power of two
    blocks: Address  # int32 (block, 6): the fields of `Block`, with the links as offsets
    block_count: int
    spacing: int  # from one position of a block to the next
    links: Address
    tap_places: Address  # int32 (tap, 2): its offset in a space, and the number of taps before it in its link
    starts: Address  # int32: the first entry of each channel, and the end of the last
    tap_of: Address  # int32 for each entry
    values: Address
    # The input, which is read as in `Activation`
    x: Address
    centres: Address
    scales: Address
    shifts: Address
    settings: Address
    kind: int
    out: Address  # the output, or backward the input's gradient
    whole_sites: int  # of the output, as in `Normalize`
    last_lanes: int
    sums: Address = None  # forward as in `gather_moments`, and backward as in `activation_gradient`
    # Forward only
    bias: Address = None
    fuse_relu: int = False
    shard_centres: Address = None
    counts: Address = None
    # Backward only. With y, the output's gradient is read as in `norm_gradient`, and the bias has none.
    grad: Address = None
    y: Address = None
    gains: Address = None
    means: Address = None
    slopes: Address = None
    offsets: Address = None
    gradient_kind: int = IDENTITY
    grads: Address = None
    shard_bytes: int = 0
    bias_grads: Address = None
    bias_shard_bytes: int = 0


class Block(NamedTuple):
    first: int
    size: int
    links: tuple[int, int]
    new_rows: tuple[int, int]  # the positions that the ring must take before it


class Turn(NamedTuple):
    """The channel whose turn it is."""

    shard: int
    tile: int
    channel: int
    space: int
    live_turns: int  # a bit for this turn and for each later one, whose channel has a weight left
    begins_shard: bool
    left: int  # the channels of the group from this one on


@inlined
def row_offset(op: Depthwise, turn: Turn, positions: int, position: int) -> int:
    """The offset of the channel's row in an array with that many positions."""
    return row_at(op, turn.tile * positions + position, turn.channel)


@inlined
def ring_row(op: Depthwise, turn: Turn, position: int) -> int:
    return turn.space + op.ring + (position & op.ring_rows - 1) * ROW_BYTES


@inlined
def to_later_turn(op: Depthwise, turn: Turn, turns: int, positions: int) -> int:
    """The bytes to the rows that a later turn will probably need. A processor does not foresee such strides."""
    return (turns + (positions * op.channels - op.group if turns >= turn.left else 0)) * ROW_BYTES


@inlined
def is_live(turn: Turn, turns: int) -> bool:
    """Whether the channel of this turn, or of one so many later, has a weight left."""
    return bool(turn.live_turns >> turns & 1)


@inlined
def _block(op: Depthwise, index: int) -> Block:
    at = int32s(op.blocks + 24 * index)
    return Block(int(at[0]), int(at[1]), (op.links + at[2], op.links + at[3]), (int(at[4]), int(at[5])))


@inlined
def _place_of(op: Depthwise, space: int, entry: int) -> tuple[int, int]:
    place = int32s(op.tap_places + 8 * int32s(op.tap_of)[entry])
    return space + place[0], int(place[1])


@inlined
def _prepare(op: Depthwise, channel: int, space: int) -> None:
    """Clear a channel's sums, and fill in its taps."""
    clear(space, TAPS + op.taps * TAP_BYTES)
    for entry in range(int32s(op.starts)[channel], int32s(op.starts)[channel + 1]):
        tap, earlier = _place_of(op, space, entry)
        floats(tap)[0] = floats(op.values)[entry]
        length = int32s(tap - earlier * TAP_BYTES + LINK_LENGTH)
        length[0] = max(length[0], earlier + 1)


@inlined
def _live_turns(op: Depthwise, first: int, last: int) -> int:
    """A bit for each of a group's first turns."""
    bits = 0
    for turn in range(last - first + LATER):
        starts = int32s(op.starts + 4 * (first + turn % (last - first)))
        bits |= int(starts[0] < starts[1]) << turn
    return bits


@inlined
def _move_sum(subtotals: int, total: int, is_first: bool) -> None:
    floats(total)[0] = reduce_sum(load(subtotals, REGISTER)) + (0.0 if is_first else floats(total)[0])
    store(subtotals, full(0.0, REGISTER))


@inlined
def _move_subtotals(op: Depthwise, shard: int, channel: int, space: int, is_first: bool) -> None:
    """Add a channel's subtotals to the shard's sums, and clear them."""
    if op.sums:
        _move_sum(space + PAIR, sums_at(op, shard, channel), is_first)
        _move_sum(space + PAIR + 4 * REGISTER, sums_at(op, shard, channel) + 4, is_first)
    if op.bias_grads:
        _move_sum(space + BIAS_SUMS, op.bias_grads + shard * op.bias_shard_bytes + 4 * channel, is_first)
    for entry in range(int32s(op.starts)[channel], int32s(op.starts)[channel + 1] if op.grads else 0):
        tap, _ = _place_of(op, space, entry)
        _move_sum(tap + TAP_SUMS, op.grads + shard * op.shard_bytes + 4 * entry, is_first)


def task_of(take_turn: Callable[[Depthwise, Turn, Block], None]) -> Callable[[Depthwise, int, int], None]:
    """The function that does a task, given the one that takes a turn. Each direction compiles only its own."""

    @inlined
    def run_task(op: Depthwise, task: int, tasks: int) -> None:
        shard = task // op.parts
        first_tile, last_tile = split_range(op.tiles, shard, tasks // op.parts)
        first_channel, last_channel = split_range(op.channels, task % op.parts, op.parts)
        for tile in range(first_tile, last_tile):
            for first in range(first_channel, last_channel, op.group):
                last = min(first + op.group, last_channel)
                live_turns = _live_turns(op, first, last)
                for index in range(op.block_count):
                    block = _block(op, index)
                    for channel in range(first, last):
                        space = op.scratch + (task * op.group + channel - first) * op.space_bytes
                        if index == 0:
                            _prepare(op, channel, space)
                        begins_shard = tile == first_tile and index == 0
                        turn = Turn(
                            shard, tile, channel, space, live_turns >> channel - first, begins_shard, last - channel
                        )
                        take_turn(op, turn, block)
                        if (index + 1) % _BLOCKS_PER_SUBTOTAL == 0 or index + 1 == op.block_count:
                            is_first = tile == first_tile and index < _BLOCKS_PER_SUBTOTAL
                            _move_subtotals(op, shard, channel, space, is_first)

    return run_task
