"""The bit fields that tell tcgen05.mma what to multiply. The compiler checks none of them."""

from jitgemm.kernels.tma import LINE_BYTES, OperandTile

INSTRUCTION_K = 16
ELEMENT_BYTES = 2

# One unit of the instruction descriptor's field for N, which the kernel lowers on a ragged tile.
EIGHT_COLUMNS = 1 << 17

_INPUT_TYPES = {"fp16": 0, "bf16": 1}
_FP32_SUMS = 1
_VERSION = 1
_SWIZZLE_128_BYTES = 2


def instruction(dtype: str, rows: int, columns: int, rows_k_major: bool, columns_k_major: bool) -> int:
    """For a dense kind::f16 MMA into fp32. `rows` counts both CTAs of a pair."""
    types = _FP32_SUMS << 4 | _INPUT_TYPES[dtype] << 7 | _INPUT_TYPES[dtype] << 10
    transposes = (not rows_k_major) << 15 | (not columns_k_major) << 16
    return types | transposes | columns // 8 * EIGHT_COLUMNS | rows // 16 << 24


def matrix(operand: OperandTile, k: int) -> int:
    """For the operand's elements from `k` on, in a stage at address 0. The hardware swizzles the address itself."""
    if operand.k_major:
        panel, along = divmod(k * ELEMENT_BYTES, LINE_BYTES)
        # One MMA stays within a line, so its leading offset is unused, and is written as 1.
        start, leading = panel * operand.panel_bytes + along, 16
    else:
        start, leading = k * LINE_BYTES, operand.panel_bytes
    stride = 8 * LINE_BYTES
    offsets = (operand.offset + start) // 16 | leading // 16 << 16 | stride // 16 << 32
    return offsets | _VERSION << 46 | _SWIZZLE_128_BYTES << 61
