"""Rounds a weight to 4-bit codes with torch alone, for the peers to lay out in their own ways."""

from typing import Any, NamedTuple

import torch

from jitgemm.spec.packing import PACKED_FORMATS

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_E8M0_BIAS = 127
_LEAST_SCALE = 1e-10  # for a group of zeros


class Codes(NamedTuple):
    format: str  # "int4" or "mxfp4"
    words: Any  # int32 [N, K / 8]
    scales: Any  # [N, groups]: bf16 for int4, and the bytes of e8m0 for mxfp4
    zeros: Any  # uint8 [N, groups], or None for mxfp4
    values: Any  # bf16 [N, K]: what they stand for

    @property
    def group_size(self) -> int:
        return int(self.values.shape[1] // self.scales.shape[1])


def quantised(weight: Any, format: str) -> Codes:
    """In the format's default groups, which must divide K."""
    groups = weight.float().unflatten(1, (-1, PACKED_FORMATS[format].group_size))
    codes, scales, zeros, values = (_int4 if format == "int4" else _mxfp4)(groups)
    return Codes(format, words_of(codes.flatten(1)), scales, zeros, values.flatten(1).bfloat16())


def words_of(codes: Any) -> Any:
    """Eight codes of the last dimension to an int32, the first in the lowest bits."""
    even, odd = codes.to(torch.uint8).unflatten(-1, (-1, 2)).unbind(-1)
    return (even + 16 * odd).contiguous().view(torch.int32)


def _int4(groups: Any) -> tuple[Any, ...]:
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = ((high - low) / 15).clamp(min=_LEAST_SCALE).bfloat16()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    return codes, scales[..., 0], zeros[..., 0].to(torch.uint8), (codes - zeros) * scales


def _mxfp4(groups: Any) -> tuple[Any, ...]:
    magnitudes, grid = groups.abs(), groups.new_tensor(_E2M1)
    exponents = magnitudes.amax(-1, keepdim=True).frexp().exponent - 3  # the largest then lies from 4 to 8
    scales = exponents.float().exp2()
    nearest = torch.bucketize(magnitudes / scales, (grid[:-1] + grid[1:]) / 2, out_int32=True)
    values = (grid[nearest] * scales).copysign(groups)
    return nearest + 8 * groups.signbit(), (exponents[..., 0] + _E8M0_BIAS).to(torch.uint8), None, values
