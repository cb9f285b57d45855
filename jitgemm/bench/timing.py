"""The timing method: CUDA graphs, weights rotated past the L2, contenders taking turns, medians."""

import contextlib
import statistics
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from jitgemm.spec.formats import DTYPES, result_dtype
from jitgemm.testing import method

Name = TypeVar("Name", bound=Hashable)
Contender = Callable[[Any], object]  # takes a weight

BYTES_PER_US = 3.0e6

# About the most that an H100 sustains, in T(FL)OP/s.
_PEAK = {"bf16": 800, "fp16": 800, "tf32": 400, "fp32": 55, "fp64": 60, "int8": 1600, "e4m3": 1600, "e5m2": 1600}


def random_matrix(rows: int, columns: int, dtype: Any) -> Any:
    if dtype.is_floating_point:
        return torch.randn(rows, columns, device="cuda", dtype=dtype)
    return (torch.randn(rows, columns, device="cuda") * 32).round().clamp(-128, 127).to(dtype)


def rotating_weights(n: int, k: int, dtype: Any) -> list[Any]:
    return [random_matrix(n, k, dtype) for _ in range(method.copies_of(n * k * dtype.itemsize))]


def roofline_us(m: int, n: int, k: int, dtype: str = "bf16", tf32: bool = False) -> float:
    """A GEMM's floor on an H100, at the dtype's peak and 3.0 TB/s."""
    moved = (m + n) * k * DTYPES[dtype].bytes + m * n * DTYPES[result_dtype(dtype, None)].bytes
    return max(arithmetic_us(m, n, k, dtype, tf32), moved / BYTES_PER_US)


def arithmetic_us(m: int, n: int, k: int, dtype: str, tf32: bool) -> float:
    return 2 * m * n * k / (_PEAK["tf32" if tf32 else dtype] * 1e6)


def race(
    contenders: Mapping[Name, Contender],
    weights: Sequence[Any],
    rough_us: float,
    rounds: int,
    turn_us: float = method.TURN_US,
    conditions: contextlib.AbstractContextManager[None] | None = None,
) -> dict[Name, float]:
    """Each contender's median microseconds per call. The order is shuffled every round, and round 0 warms up."""
    calls = method.calls_per_turn(len(weights), rough_us, turn_us)
    stream = torch.cuda.Stream()
    graphs = {name: _capture(contender, weights, calls, stream) for name, contender in contenders.items()}
    turns: dict[Name, list[tuple[Any, Any]]] = {name: [] for name in graphs}
    for graph in graphs.values():
        graph.replay()  # the first uploads it
    with conditions or contextlib.nullcontext():
        for name in method.turns(graphs, rounds):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graphs[name].replay()
            end.record()
            turns[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in events[1:]) * 1000 / calls
        for name, events in turns.items()
    }


def through(backend: str, contender: Contender) -> Contender:
    """`contender`, with torch sending its GEMMs to "cublas" or "cublaslt"."""

    def call(weight: Any) -> None:
        previous = torch.backends.cuda.preferred_blas_library()
        torch.backends.cuda.preferred_blas_library(backend)
        try:
            contender(weight)
        finally:
            torch.backends.cuda.preferred_blas_library(previous)

    return call


def leaving(sms: int, contender: Contender) -> Contender:
    """`contender`, with torch telling cuBLASLt to leave `sms` SMs alone."""

    def call(weight: Any) -> None:
        torch._C._set_sm_carveout_experimental(sms)
        try:
            through("cublaslt", contender)(weight)
        finally:
            torch._C._set_sm_carveout_experimental(None)

    return call


@contextlib.contextmanager
def torch_tf32(allowed: bool) -> Iterator[None]:
    previous = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = previous


def _capture(contender: Contender, weights: Sequence[Any], calls: int, stream: Any) -> Any:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        contender(weights[0])
        graph.capture_begin()
        for index in range(calls):
            contender(weights[index % len(weights)])
        graph.capture_end()
    torch.cuda.synchronize()
    return graph
