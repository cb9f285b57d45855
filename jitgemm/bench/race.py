"""One race between jitgemm and its peers."""

from dataclasses import replace
from typing import Any

import torch

from jitgemm.bench import programs, timing
from jitgemm.bench.convolutions import ConvolutionOperands
from jitgemm.bench.operands import TOLERANCE, CaseOperands
from jitgemm.bench.peers import usable_peers
from jitgemm.bench.report import Times
from jitgemm.bench.suites import Case
from jitgemm.dispatch.calls import execute
from jitgemm.dispatch.forms import LINEAR
from jitgemm.errors import ArgumentError, Error
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.testing import method
from jitgemm.workloads.convolutions import Convolution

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
_PEER_TOLERANCE = 6e-3


def against_peers(case: Case, problem: Problem, options: Options, rounds: int) -> Times:
    if not torch.cuda.is_available():
        raise Error("bench reaches cuBLAS through torch, and this build of torch cannot use the GPU")
    if problem.dtype == "int8" and (problem.m <= 16 or problem.n % 8 or problem.k % 8):
        raise ArgumentError(
            "the int8 peer, torch._int_mm, needs M above 16, and N and K that are multiples of 8, not "
            f"{problem.m}x{problem.n}x{problem.k}"
        )
    try:
        if case.convolution:
            return _race_convolution(case.convolution, problem, options, rounds)
        if case.scaling or case.grouping:
            return _race_scaled_or_grouped(case, options, rounds)
        times = _race(problem, options, rounds, case.held_sms)
    except torch.cuda.OutOfMemoryError:
        raise Error(f"{problem.m}x{problem.n}x{problem.k} does not fit in the GPU's free memory") from None
    ours, default = times.pop("jitgemm"), times.pop("default", None)
    return Times(ours, {"cuBLAS": min(times.values())}, {}, default)


def _race_scaled_or_grouped(case: Case, options: Options, rounds: int) -> Times:
    operands = CaseOperands(case)
    torch.cuda.synchronize()  # constant_b promises that the weights are written
    contenders = {name: operands.ours(**vars(each)) for name, each in _variants(options).items()}
    for contender in contenders.values():
        if not (error := operands.error_of(contender)) <= TOLERANCE:
            raise _wrong(f"{case.suite} result for {case.m}x{case.n}x{case.k}", error)
    peers, missing = usable_peers(operands)
    times = timing.race({**peers, **contenders}, operands.weights, operands.rough_us, rounds)
    return Times(times["jitgemm"], {name: times[name] for name in peers}, missing, times.get("default"))


def _race_convolution(layer: Convolution, problem: Problem, options: Options, rounds: int) -> Times:
    operands = ConvolutionOperands(layer, problem.dtype, problem.traits.tf32)
    torch.cuda.synchronize()  # constant_b promises that the weights are written
    contenders = {}
    for name, each in _variants(options).items():
        contenders[name] = operands.ours(**{key: value for key, value in vars(each).items() if key != "expected_m"})
        # cuDNN has errors of its own, which are larger where it picks Winograd's method.
        if not (error := operands.error_of(contenders[name])) <= _PEER_TOLERANCE:
            raise _wrong(f"{problem.dtype} result for {layer}", error)
    times = timing.race({"cuDNN": operands.cudnn, **contenders}, operands.inputs, operands.rough_us, rounds)
    return Times(times["jitgemm"], {"cuDNN": times["cuDNN"]}, {}, times.get("default"))


def _variants(options: Options) -> dict[str, Options]:
    default = {"default": replace(options, batch_invariant=False)} if options.batch_invariant else {}
    return {"jitgemm": options} | default


def _race(problem: Problem, options: Options, rounds: int, held_sms: int) -> dict[str, float]:
    m, n, k, traits = problem.m, problem.n, problem.k, problem.traits
    dtype, out_dtype = (getattr(torch, DTYPES[name].long_name) for name in (traits.dtype, traits.out_dtype))
    x, weights = timing.random_matrix(m, k, dtype), timing.rotating_weights(n, k, dtype)
    out = torch.empty(m, problem.out_columns, device="cuda", dtype=out_dtype)
    rough_us = timing.roofline_us(m, n, k, traits.dtype, traits.tf32)
    if 2 * rough_us > method.TURN_US:
        del weights[2:]  # a turn uses every weight, and two such calls already fill it
    if traits.gated:
        x /= k**0.5  # or silu would only ever see its two straight ends
    reference = x.double() @ weights[0].double().T
    if traits.gated:
        reference = torch.nn.functional.silu(reference[:, : n // 2]) * reference[:, n // 2 :]
    torch.cuda.synchronize()  # constant_b promises that the weights are written

    def ours(options: Options) -> timing.Contender:
        settings: dict[str, Any] = vars(options) | {"tf32": traits.tf32, "activation": traits.activation}
        del settings["expected_m"]
        return lambda weight: execute(LINEAR, x, weight, out, dict(settings))

    contenders = {name: ours(each) for name, each in _variants(options).items()}
    peers = _peers(x, out, traits.gated, held_sms)
    # The gated peer is partly our own code. It rounds three times.
    for name, contender in (contenders | (peers if traits.gated else {})).items():
        out.fill_(torch.nan if dtype.is_floating_point else -(2**31))
        contender(weights[0])
        _check(problem, out, reference, roundings=3 if name in peers else 1)
    with timing.torch_tf32(traits.tf32):
        conditions = programs.holding(held_sms) if held_sms else None
        return timing.race(peers | contenders, weights, rough_us, rounds, conditions=conditions)


def _peers(x: Any, out: Any, gated: bool, held_sms: int) -> dict[str, timing.Contender]:
    if x.dtype == torch.int8:  # which has only the one back end
        return {"cublaslt": lambda weight: torch._int_mm(x, weight.T, out=out)}
    sums = out.new_empty(out.shape[0], 2 * out.shape[1]) if gated else out

    def multiply(weight: Any) -> None:
        torch.mm(x, weight.T, out=sums)
        if gated:
            programs.silu_and_multiply(sums, out)

    peers = {name: timing.through(name, multiply) for name in ("cublas", "cublaslt")}
    return peers | ({"carve-out": timing.leaving(held_sms, multiply)} if held_sms else {})


def _check(problem: Problem, out: Any, reference: Any, roundings: int) -> None:
    rounding, per_root_k = _TOLERANCES["tf32" if problem.traits.tf32 else problem.dtype]
    error = float((out.double() - reference).norm() / reference.norm())
    if not error <= roundings * rounding + per_root_k * problem.k**0.5:
        raise _wrong(f"{problem.dtype} result for {problem.m}x{problem.n}x{problem.k}", error)


def _wrong(result: str, error: float) -> Error:
    return Error(f"the {result} is wrong, by a relative {error:.2g}; please report this")
