"""How a matrix product is cut up for the registers, the caches and the threads.

The result is computed in tiles that fit the registers. A column of tiles is a panel. The part of
the right matrix that a panel needs stays in the first-level cache while all its tiles are done,
and the rows of the left matrix for a chunk of tiles stay in the second while all panels are done.
A small product is one chunk and copies nothing.
"""

import dataclasses
import math

from gradvalve.compiler.codegen.target import Target
from gradvalve.typing import Shape

# A deeper product is summed in several passes over its result.
DEEPEST_SINGLE_PASS = 512

_PASS_DEPTH = 256
_FIRST_LEVEL_BYTES = 32 * 1024
_LEFT_CHUNK_BYTES = 272 * 1024
_TALLEST_TILE = 8
_CACHE_LINE = 64
_RUN_BYTES = 256
# A multiply-add takes four cycles and two start in each, so fewer sums than this leave gaps.
_SUMS_IN_FLIGHT = 8


def _ceiling(amount: int, unit: int) -> int:
    return -(-amount // unit)


@dataclasses.dataclass(frozen=True)
class Blocking:
    """The plan for one product. Tiles are `height` rows tall, but the last ones are one less."""

    lanes: int
    height: int
    tiles: int
    tall_tiles: int
    panel_width: int
    panels: int
    group: int  # Panels that are packed together, so that memory is read in longer runs.
    pass_depth: int
    chunk_tiles: int
    packs_left: bool
    packs_right: bool
    splits_panels: bool
    itemsize: int

    @property
    def packed_panel_size(self) -> int:
        """The elements of scratch for one panel's part of the right matrix, and a spare row."""
        return (self.pass_depth + 1) * self.panel_width

    @property
    def packed_right_size(self) -> int:
        """The elements of scratch for a group of panels."""
        return self.packed_panel_size * self.group * self.packs_right

    @property
    def packed_depth(self) -> int:
        """The length of a packed row: an odd number of cache lines, so that rows do not collide."""
        line = _CACHE_LINE // self.itemsize
        return (_ceiling(self.pass_depth + 1, line) | 1) * line

    @property
    def scratch_bytes(self) -> int:
        """The scratch that the product needs."""
        left = self.chunk_tiles * self.height * self.packed_depth * self.packs_left
        return (self.packed_right_size + left) * self.itemsize


def _tile_cycles(height: int, vectors: int) -> float:
    loads = height + vectors
    return max(height * vectors, _SUMS_IN_FLIGHT + 1, loads * 1.25) / 2


def _choose_tile(rows: int, vectors: int, target: Target) -> tuple[int, int]:
    """The number of tiles down the result, and their width in vectors."""
    spare = 1 if target.has_fused_multiply_add else 2
    choices = []
    for width in range(1, min(vectors, 4) + 1):
        tallest = min(_TALLEST_TILE, (target.registers - spare - width) // width)
        tiles = _ceiling(rows, tallest)
        height, taller = divmod(rows, tiles)
        cycles = sum(
            count * panels * _tile_cycles(tile_height, tile_width)
            for count, tile_height in ((taller, height + 1), (tiles - taller, height))
            for panels, tile_width in ((vectors // width, width), (1, vectors % width))
            if tile_width
        )
        # A ragged last panel doubles the code, so it must gain something.
        choices.append((cycles * (1.04 if vectors % width else 1), width, tiles))
    _, width, tiles = min(choices)
    return tiles, width


def plan(
    sizes: Shape, left: Shape, right: Shape, itemsize: int, target: Target, shares: int
) -> Blocking:
    """Plans a product of these (rows, depth, columns), given the strides of both matrices."""
    rows, depth, columns = sizes
    lanes = min(target.lanes(max(itemsize, 4)), 1 << (columns - 1).bit_length())
    tiles, width = _choose_tile(rows, _ceiling(columns, lanes), target)
    height = _ceiling(rows, tiles)
    panels = _ceiling(columns, width * lanes)
    passes = 1 if depth <= DEEPEST_SINGLE_PASS else math.ceil(depth / _PASS_DEPTH - 0.25)
    pass_depth = _ceiling(depth, passes)

    # Each share copies, or at least reads, all of the matrix that is not split.
    splits_panels = columns >= rows and panels % shares * 8 <= panels and panels >= shares
    own_tiles = tiles if splits_panels else _ceiling(tiles, shares)
    own_panels = _ceiling(panels, shares) if splits_panels else panels
    chunks = _ceiling(own_tiles * height * pass_depth * itemsize, _LEFT_CHUNK_BYTES)

    def outgrows_first_level(stride: int) -> bool:
        return pass_depth * abs(stride) * itemsize > _FIRST_LEVEL_BYTES

    if left[1] == 1:
        left_collides = passes > 1 and left[0] * itemsize % 2048 == 0
    else:
        left_collides = left[0] == 1 and outgrows_first_level(left[1])
    right_collides = right[1] == 1 and outgrows_first_level(right[0]) and own_tiles >= 6
    return Blocking(
        lanes=lanes,
        height=height,
        tiles=tiles,
        tall_tiles=rows - tiles * (height - 1),
        panel_width=width * lanes,
        panels=panels,
        group=min(own_panels, _ceiling(_RUN_BYTES, width * lanes * itemsize))
        if right_collides
        else 1,
        pass_depth=pass_depth,
        chunk_tiles=_ceiling(own_tiles, chunks),
        packs_left=left_collides and own_panels >= 6,
        packs_right=right[1] not in (0, 1) or right_collides,
        splits_panels=splits_panels,
        itemsize=itemsize,
    )
