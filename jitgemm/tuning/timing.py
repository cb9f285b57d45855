"""The timing method: CUDA graphs, weights rotated past the L2, contenders taking turns, medians."""

import random
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch

Name = TypeVar("Name", bound=Hashable)
Contender = Callable[[Any], object]  # takes a weight

_ROTATED_BYTES = 200 << 20
_MOST_COPIES = 256


def rotating_weights(n: int, k: int, dtype: Any) -> list[Any]:
    """Enough distinct weights that none is still in the L2 when its turn comes again."""
    copies = max(2, min(_MOST_COPIES, -(-_ROTATED_BYTES // (n * k * dtype.itemsize))))
    return [torch.randn(n, k, device="cuda", dtype=dtype) for _ in range(copies)]


def roofline_us(m: int, n: int, k: int) -> float:
    """A 16-bit GEMM's floor on an H100, at 800 TFLOP/s and 3.0 TB/s."""
    return max(2 * m * n * k / 800e6, 2 * (m * k + n * k + m * n) / 3.0e6)


def race(
    contenders: Mapping[Name, Contender], weights: Sequence[Any], rough_us: float, rounds: int, turn_us: float = 1500
) -> dict[Name, float]:
    """Each contender's median microseconds per call. The order is shuffled every round, and round 0 warms up."""
    calls = len(weights) * max(1, round(turn_us / rough_us / len(weights)))
    calls = min(calls, max(len(weights), 1000))
    stream = torch.cuda.Stream()
    graphs = {name: _capture(contender, weights, calls, stream) for name, contender in contenders.items()}
    turns: dict[Name, list[tuple[Any, Any]]] = {name: [] for name in graphs}
    for number in range(rounds + 1):
        for name in random.Random(number).sample(list(graphs), len(graphs)):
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
