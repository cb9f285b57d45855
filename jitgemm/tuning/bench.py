"""One race between `jitgemm.linear` and cuBLAS."""

from typing import Any

import torch

import jitgemm
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.options import Options
from jitgemm.tuning import timing

# Relative error allowed for rounding the inputs or the result (to bf16 costs about 0.0017), and for each root of K,
# since a sum's error grows as that.
_TOLERANCES = {
    "bf16": (3e-3, 1e-6),
    "fp16": (5e-4, 1e-6),
    "tf32": (1e-3, 1e-6),
    "fp32": (1e-6, 1e-7),
    "fp64": (1e-14, 1e-15),
    "int8": (0.0, 0.0),
}


def against_cublas(problem: jitgemm.Problem, options: Options, rounds: int) -> tuple[float, float]:
    """Microseconds for jitgemm, and for the faster of torch's two cuBLAS back ends."""
    if not torch.cuda.is_available():
        raise jitgemm.Error("bench reaches cuBLAS through torch, and this build of torch cannot use the GPU")
    if problem.dtype == "int8" and (problem.m <= 16 or problem.n % 8 or problem.k % 8):
        raise jitgemm.ArgumentError(
            "the int8 peer, torch._int_mm, needs M above 16, and N and K that are multiples of 8, not "
            f"{problem.m}x{problem.n}x{problem.k}"
        )
    try:
        times = _race(problem, options, rounds)
    except torch.cuda.OutOfMemoryError:
        raise jitgemm.Error(f"{problem.m}x{problem.n}x{problem.k} does not fit in the GPU's free memory") from None
    return times.pop("jitgemm"), min(times.values())


def _race(problem: jitgemm.Problem, options: Options, rounds: int) -> dict[str, float]:
    m, n, k, traits = problem.m, problem.n, problem.k, problem.traits
    dtype, out_dtype = (getattr(torch, DTYPES[name].long_name) for name in (traits.dtype, traits.out_dtype))
    x, weights = timing.random_matrix(m, k, dtype), timing.rotating_weights(n, k, dtype)
    out = torch.full((m, n), torch.nan if dtype.is_floating_point else -(2**31), device="cuda", dtype=out_dtype)
    rough_us = timing.roofline_us(m, n, k, traits.dtype, traits.tf32)
    if 2 * rough_us > timing.TURN_US:
        del weights[2:]  # a turn uses every weight, and two such calls already fill it
    torch.cuda.synchronize()  # constant_b promises that the weights are written

    def ours(weight: Any) -> None:
        jitgemm.linear(x, weight, out=out, tf32=traits.tf32, config=options.config, constant_b=options.constant_b)

    ours(weights[0])
    _check(problem, out, x.double() @ weights[0].double().T)
    peers: dict[str, timing.Contender]
    if traits.dtype == "int8":  # which has only the one back end
        peers = {"cublaslt": lambda w: torch._int_mm(x, w.T, out=out)}
    else:
        peers = {name: timing.through(name, lambda w: torch.mm(x, w.T, out=out)) for name in ("cublas", "cublaslt")}
    with timing.torch_tf32(traits.tf32):
        return timing.race(peers | {"jitgemm": ours}, weights, rough_us, rounds)


def _check(problem: jitgemm.Problem, out: Any, reference: Any) -> None:
    rounding, per_root_k = _TOLERANCES["tf32" if problem.traits.tf32 else problem.dtype]
    error = float((out.double() - reference).norm() / reference.norm())
    if not error <= rounding + per_root_k * problem.k**0.5:
        raise jitgemm.Error(
            f"the {problem.dtype} result for {problem.m}x{problem.n}x{problem.k} is wrong, by a relative {error:.2g}; "
            "please report this"
        )
