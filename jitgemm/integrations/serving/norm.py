"""Launches the kernel that adds the residual and norms it."""

import struct

from torch import Tensor

from jitgemm import process, settings
from jitgemm.arrays.library import library_of
from jitgemm.errors import ArgumentError
from jitgemm.jit.launcher import Launcher
from jitgemm.kernels.norm import norm_program, norm_threads
from jitgemm.spec.formats import dtype_name

_NORM = struct.Struct("5QIf")


def launch_norm(
    x: Tensor, residual: Tensor, weight: Tensor, normed: Tensor, sum: Tensor, epsilon: float, sm_count: int | None
) -> None:
    """All are packed and aligned matrices, and the weight is one row."""
    (rows, width), device = x.shape, x.get_device()
    if (residual.shape, weight.shape, residual.dtype, weight.dtype) != (x.shape, (1, width), x.dtype, x.dtype):
        raise ArgumentError("a norm's input, its residual and its weight must have one dtype and one width")
    kind = (rows, width, x.dtype, device, sm_count)
    launcher = process.current.calls.get(kind, _norm_launcher, *kind)
    addresses = x.data_ptr(), residual.data_ptr(), weight.data_ptr(), normed.data_ptr(), sum.data_ptr()
    launcher.launch_with([_NORM.pack(*addresses, rows, epsilon)], library_of(x).current_stream(device))


def _norm_launcher(rows: int, width: int, dtype: object, device: int, sm_count: int | None) -> Launcher:
    function = norm_program(width, dtype_name("dtype", dtype)).function_on(device, norm_threads(width))
    return Launcher(function, device, sm_count, rows, overlaps=settings.pdl() and sm_count is None)
