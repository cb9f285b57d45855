"""One race between `jitgemm.linear` and cuBLAS."""

import torch

import jitgemm
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.options import Options
from jitgemm.tuning import timing

# Rounding to bf16 costs about 0.0017.
_MAX_RELATIVE_ERROR = 3e-3


def against_cublas(problem: jitgemm.Problem, options: Options, rounds: int) -> tuple[float, float]:
    """Microseconds for jitgemm, and for the faster of torch's two cuBLAS back ends."""
    if not torch.cuda.is_available():
        raise jitgemm.Error("bench reaches cuBLAS through torch, and this build of torch cannot use the GPU")
    try:
        times = _race(problem, options, rounds)
    except torch.cuda.OutOfMemoryError:
        raise jitgemm.Error(f"{problem.m}x{problem.n}x{problem.k} does not fit in the GPU's free memory") from None
    return times.pop("jitgemm"), min(times.values())


def _race(problem: jitgemm.Problem, options: Options, rounds: int) -> dict[str, float]:
    m, n, k, dtype = problem.m, problem.n, problem.k, getattr(torch, DTYPES[problem.dtype].long_name)
    x, out = torch.randn(m, k, device="cuda", dtype=dtype), torch.full((m, n), torch.nan, device="cuda", dtype=dtype)
    weights = timing.rotating_weights(n, k, dtype)
    reference = x.float() @ weights[0].float().T
    torch.cuda.synchronize()  # constant_b promises that the weights are written

    contenders = {name: timing.through(name, lambda w: torch.mm(x, w.T, out=out)) for name in ("cublas", "cublaslt")}
    contenders["jitgemm"] = lambda w: jitgemm.linear(
        x, w, out=out, config=options.config, constant_b=options.constant_b
    )
    contenders["jitgemm"](weights[0])
    error = float((out.float() - reference).norm() / reference.norm())
    if not error < _MAX_RELATIVE_ERROR:
        raise jitgemm.Error(f"the result for {m}x{n}x{k} is wrong, by a relative {error:.2g}; please report this")
    return timing.race(contenders, weights, timing.roofline_us(m, n, k), rounds)
