"""The races that time no GEMM: `quantize` by itself, and a warm call's time on the host."""

import functools
import statistics
import time
from typing import Any

import torch

from jitgemm.bench import graphs
from jitgemm.bench.fused_peers import IN_TORCH, inductors_quantize
from jitgemm.bench.peers import why_missing
from jitgemm.bench.report import Times
from jitgemm.bench.suites import Case
from jitgemm.dispatch.calls import execute
from jitgemm.dispatch.forms import LINEAR
from jitgemm.dispatch.quantizing import Recipe, quantized
from jitgemm.errors import Error
from jitgemm.spec.epilogues import epilogue_of
from jitgemm.testing import timing

_BYTES_PER_US = 3e6  # roughly
_CALLS_AT_A_TIME = 64  # few enough that the queue of launches never fills
_HOST_TURNS_PER_ROUND = 8


def _normal(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def race_quantize(case: Case, rounds: int) -> Times:
    """The plain time is that of a copy which moves as many bytes: two in and one out for each element."""
    scaling, size = str(case.scaling), case.m * case.k
    recipe = Recipe(scaling)
    # The results rotate too, or they would never leave the L2.
    xs = [_normal(case.m, case.k) for _ in range(timing.copies_of(size))]
    copies = [(x, quantized(x, recipe), torch.empty_like(x)) for x in xs]
    x, (values, scales), _ = copies[0]
    restored = values.float().view(*scales.shape, -1) * scales[..., None]
    if not (restored.view(x.shape) - x).norm() < 2**-5 * x.float().norm():
        raise Error(f"jitgemm failed on {case.suite} {case.name}: its result is wrong; please report this")
    calls = {
        "jitgemm": lambda x, out, _: quantized(x, recipe, out),
        "plain": lambda x, _, room: room.view(-1)[: size * 3 // 4].copy_(x.view(-1)[: size * 3 // 4]),
    }
    missing, kept = {}, {}
    try:
        inductors_quantize(x, scaling)
        calls["Inductor"] = lambda x, *_: kept.update({id(x): inductors_quantize(x, scaling)})
    except Exception as refusal:
        missing["Inductor"] = why_missing(refusal)
    rotations = {
        name: graphs.Rotation(functools.partial(lambda call, copy: call(*copy), call), copies, 3 * size / _BYTES_PER_US)
        for name, call in calls.items()
    }
    times = graphs.times_of(rotations, rounds)
    return Times(times.pop("jitgemm"), plain=times.pop("plain"), peers=times, missing=missing)


def race_on_the_host(case: Case, rounds: int) -> Times:
    """Each call of a turn has other arrays. The peer is torch's GEMM followed by its eager operations."""
    m, n, k, epilogue = case.m, case.n, case.k, epilogue_of(case.activation)
    sets = [(_normal(m, k), _normal(n, k), _normal(m, n), _normal(n), _normal(m, n)) for _ in range(_CALLS_AT_A_TIME)]
    calls = {
        "jitgemm": lambda x, weight, out, gain, residual: execute(
            LINEAR, x, weight, out, {"activation": epilogue, "operands": {"gain": gain, "residual": residual}}
        ),
        "plain": lambda x, weight, out, gain, residual: execute(LINEAR, x, weight, out, {}),
        "torch": lambda x, weight, out, *operands: IN_TORCH[case.name](
            torch.nn.functional.linear(x, weight), *operands
        ),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name in timing.turns(calls, rounds * _HOST_TURNS_PER_ROUND):
        torch.cuda.synchronize()
        call, start = calls[name], time.perf_counter()
        for arrays in sets:
            call(*arrays)  # type: ignore[no-untyped-call]
        samples[name].append((time.perf_counter() - start) * 1e6 / len(sets))
    times = {name: statistics.median(each) for name, each in samples.items()}
    return Times(times.pop("jitgemm"), plain=times.pop("plain"), peers=times, missing={})
