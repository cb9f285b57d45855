"""How a tile's results are cut into chunks on their way out through shared memory."""

import functools
from math import gcd
from typing import NamedTuple

from jitgemm.kernels.epilogue import instructions_of
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.traits import Traits

# A chunk's fence and barrier take about as long as issuing this many TMA stores.
_BOXES_PER_CHUNK = 5

_LONG_ACTIVATION = 16  # instructions

# A consumer's addresses, ring and scheduler, as ptxas allots them.
BOOKKEEPING_REGISTERS = 24


class Staging(NamedTuple):
    """One warpgroup's output buffers. A chunk is 64 of wgmma's rows by `sum_columns`, and gating halves one."""

    transposed: bool  # whether the output's lines run along wgmma's rows
    chunks: int
    sum_columns: int
    chunk_rows: int
    chunk_columns: int
    chunk_bytes: int
    line_bytes: int
    box_lines: int
    registers: int  # that a thread needs beside its accumulators
    buffers: int = 2  # the least that lets a store overlap the next chunk

    @property
    def words(self) -> int:
        """The registers that one thread's share of a finished chunk takes."""
        return self.chunk_bytes // (128 * 4)


class Staged(NamedTuple):
    """An operand whose chunks come in through the buffers that the results then leave by."""

    name: str
    dtype: str


@functools.cache
def staged_operand(traits: Traits) -> Staged | None:
    """The first that has an element for each result, if both are of 16 bits."""
    each_result = [Staged(name, kind.dtype) for name, kind in traits.slots.items() if kind and kind.axes == "mn"]
    if traits.c_dtype and not traits.gated:
        each_result.append(Staged("c", traits.c_dtype))
    is_narrow = DTYPES[traits.out_dtype].bytes == 2 and not traits.quantize_out
    return next((each for each in each_result if is_narrow and DTYPES[each.dtype].bytes == 2), None)


@functools.cache
def arrays_along(traits: Traits) -> list[str]:
    """The axes of each array that threads read for themselves: c, the bias, and the epilogue's."""
    arrays = {"c": traits.c_dtype and "mn", "bias": traits.bias_dtype and "n"}
    arrays |= {name: kind and kind.axes for name, kind in traits.slots.items()}
    arrays |= {"weights": "m" * traits.weighs_rows, "tokens": "m" * (traits.gathers and traits.scaling == "row")}
    staged = staged_operand(traits)
    return [axes for name, axes in arrays.items() if axes and not (staged and name == staged.name)]


@functools.cache
def staging_options(traits: Traits, swap_ab: bool, blocks: int, sum_columns: int, elastic: bool) -> tuple[Staging, ...]:
    """Fastest first. The last one needs the least shared memory and registers."""
    size = DTYPES[traits.out_dtype].bytes
    transposed = swap_ab == (traits.layout_out == "row")
    rows = 32 if traits.gated and swap_ab else 64
    sums_per_column = 2 if traits.gated and not swap_ab else 1
    columns = sum_columns // sums_per_column
    whole = 0 if elastic else columns  # what the boxes must divide; threads store an elastic tile's last chunk

    def staging(width: int) -> Staging:
        values = width * sums_per_column // 2
        # Each element needs an address as well as a place. A vector repeats, but for one row in two or one column.
        across, down = ("m", "n") if swap_ab else ("n", "m")
        each = {"mn": 2 * values, across: values // 2, down: 4}
        loaded = min(sum(map(each.__getitem__, arrays_along(traits))), 3 * values + 8) + 2 * len(traits.slots)
        loaded += (values // 2 + 8) * bool(staged_operand(traits))
        loaded += 4 * bool(traits.blocks and traits.blocks.known.has_row_factors)
        if traits.scaling == "row":  # with a bias too, a wide chunk has more addresses in flight
            loaded += values // 2 + 2 + 8 * (bool(traits.bias_dtype) and values > 16)
        line_bytes, box_lines = (min(128, rows * size), gcd(width, whole)) if transposed else (width * size, rows)
        chunks, registers = blocks * ceil_div(columns, width), BOOKKEEPING_REGISTERS + values + loaded
        return Staging(
            transposed, chunks, 2 * values, rows, width, rows * width * size, line_bytes, box_lines, registers
        )

    def cost(option: Staging) -> int:
        boxes = blocks * rows * columns * size // (option.line_bytes * option.box_lines)
        return _BOXES_PER_CHUNK * option.chunks + boxes

    # Transposed, a chunk is any number of lines. Otherwise its width is a line, which a swizzle must span exactly.
    narrow, wide = (line_bytes // size // sums_per_column for line_bytes in (64, 128))
    widths = range(8, min(columns, wide) + 1, 8) if transposed else {gcd(whole, narrow), gcd(whole, wide)}
    options = sorted(map(staging, widths), key=lambda option: (cost(option), option.chunk_columns))
    # A block of K makes a packed kernel's stages deep, and its largest tiles then have little room to spare.
    least = min(narrow, 16) if traits.b_format and transposed else narrow
    last = next(index for index, option in enumerate(options) if option.chunk_columns <= least)
    return tuple(options[: last + 1])


def held_chunks(traits: Traits, swap_ab: bool, staging: Staging, spare_registers: int) -> int:
    """How many of a tile's finished chunks can wait in registers, to be stored while the next tile is multiplied."""
    # Their epilogue is unrolled, which a long one would make slow to compile. Without TMA, storing takes the threads.
    is_long = instructions_of(traits) > _LONG_ACTIVATION
    if "mn" in arrays_along(traits) or is_long or traits.align_out < FULL_ALIGNMENT:
        return 0
    fitting = max(0, min(staging.chunks, (spare_registers - _holding_overhead(traits, swap_ab)) // staging.words))
    # A staged operand waits in the same registers, and leaves none for storing other chunks.
    return 0 if staged_operand(traits) and fitting < staging.chunks else fitting


def registers_holding(traits: Traits, swap_ab: bool, staging: Staging, chunks: int) -> int:
    """With a margin for an activation's temporaries, which ptxas would sooner spill than do without."""
    margin = 16 * bool(traits.activation or staged_operand(traits))
    return _holding_overhead(traits, swap_ab) + chunks * staging.words + margin if chunks else 0


def _holding_overhead(traits: Traits, swap_ab: bool) -> int:
    """Where the held chunks belong, the addresses that sending one needs, and the terms being loaded to finish them."""
    is_staged, down = bool(staged_operand(traits)), "n" if swap_ab else "m"
    vectors = sum(4 if is_staged and axes == down else 8 for axes in arrays_along(traits))
    temporaries = traits.gated * (12 if traits.ragged else 8 * (instructions_of(traits) > _LONG_ACTIVATION // 2))
    return 12 + vectors + temporaries + 20 * (traits.scaling == "row")
