"""Launches the kernels that keep the DRAM busy between a step's GEMMs."""

import struct

from torch import Tensor

from jitgemm import process, settings
from jitgemm.arrays.library import library_of
from jitgemm.errors import ArgumentError
from jitgemm.gpu import driver
from jitgemm.jit.launcher import Launcher
from jitgemm.kernels.gaps import PREFETCH_CHUNK, norm_program, norm_threads, prefetch_program
from jitgemm.spec.formats import dtype_name

_NORM, _PREFETCH = struct.Struct("5QIf"), struct.Struct("Q4I")


def norm(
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


MODE, MOST, CYCLES, CTAS = "branch", 24 << 20, 0, 32


def prefetch(weight: Tensor, rows: int, device: int, stream: int) -> None:
    """Adds a branch to the graph that `stream` captures. No later node waits for it."""
    if MODE == "none" or rows > 256:
        return
    size = weight.numel() * weight.itemsize
    chunks = min(size, MOST) // PREFETCH_CHUNK
    if not chunks:
        return
    stride = size // chunks // 128 * 128
    function = prefetch_program().function_on(device, 32)
    launcher = Launcher(function, device, None, grid=(CTAS, 1, 1), overlaps=MODE != "branch")
    waits = {"branch": 0, "early": 0, "branchwait": 1, "inline": 2}[MODE]
    cuda = driver.api()
    _, _, _, _, nodes, *_ = cuda.cuStreamGetCaptureInfo(stream)
    nodes = [cuda.CUgraphNode(int(each)) for each in nodes]
    launcher.launch_with([_PREFETCH.pack(weight.data_ptr(), chunks, stride, CYCLES, waits)], stream)
    if MODE != "inline":
        driver.call("cuStreamUpdateCaptureDependencies", stream, nodes, None, len(nodes), 1)
