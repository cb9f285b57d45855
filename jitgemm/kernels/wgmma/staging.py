"""How a tile's results are cut into chunks on their way out through shared memory."""

import functools
from math import gcd
from typing import NamedTuple

from jitgemm.kernels.family import ceil_div
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.problem import Traits

# A chunk's fence and barrier take about as long as issuing this many TMA stores.
_BOXES_PER_CHUNK = 5

# A consumer's addresses, ring and scheduler, as ptxas allots them.
_BOOKKEEPING_REGISTERS = 24


class Staging(NamedTuple):
    """One warpgroup's output buffers, each for 64 of wgmma's rows by `chunk_columns`."""

    transposed: bool  # whether the output's lines run along wgmma's rows
    chunks: int
    chunk_columns: int
    chunk_bytes: int
    line_bytes: int
    box_lines: int
    registers: int  # that a thread needs beside its accumulators
    buffers: int = 2  # the least that lets a store overlap the next chunk


@functools.cache
def staging_options(traits: Traits, swap_ab: bool, blocks: int, columns: int) -> tuple[Staging, ...]:
    """Fastest first. The last one needs the least shared memory and registers."""
    size = DTYPES[traits.out_dtype].bytes
    transposed = swap_ab == (traits.layout_out == "row")

    def staging(width: int) -> Staging:
        values = width // 2
        # Each element of c needs an address as well as a place. A bias repeats, but for one row in two or one column.
        loaded = 2 * values * bool(traits.c_dtype) + (4 if swap_ab else values // 2) * bool(traits.bias_dtype)
        line_bytes, box_lines = (128, gcd(width, columns)) if transposed else (width * size, 64)
        registers = _BOOKKEEPING_REGISTERS + values + loaded
        return Staging(
            transposed, blocks * ceil_div(columns, width), width, 64 * width * size, line_bytes, box_lines, registers
        )

    def cost(option: Staging) -> int:
        return _BOXES_PER_CHUNK * option.chunks + blocks * 64 * columns * size // (option.line_bytes * option.box_lines)

    # Transposed, a chunk is any number of lines. Otherwise its width is a line, which a swizzle must span exactly.
    narrow, wide = 64 // size, 128 // size
    widths = range(8, min(columns, wide) + 1, 8) if transposed else {gcd(columns, narrow), gcd(columns, wide)}
    options = sorted(map(staging, widths), key=lambda option: (cost(option), option.chunk_columns))
    last = next(index for index, option in enumerate(options) if option.chunk_columns <= narrow)
    return tuple(options[: last + 1])
