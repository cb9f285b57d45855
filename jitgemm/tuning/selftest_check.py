"""Runs one case of the self-test on the GPU, and compares it with the exact result."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import jitgemm
from jitgemm.runtime import driver
from jitgemm.spec.dtypes import DTYPES
from jitgemm.tuning.selftest_cases import Case, Placement
from jitgemm.tuning.selftest_memory import NAN, UNWRITTEN, Buffer, from_bits, to_bits

# The largest input, by the result's dtype. Every sum stays exact, in any order; the wider ranges show up a sum that
# is taken in a narrower type than it should be.
_REACH = {"fp64": 2**14, "int32": 127}
_USUAL_REACH = 3

_PACKED = Placement(0, (0, 0, 1))


def fault_in(case: Case, device: int) -> str | None:
    """What is wrong with this case's result, or None. The device's context must be current."""
    problem, traits = case.problem, case.problem.traits
    batch, m, n, k = problem.batch, problem.m, problem.n, problem.k
    random, reach = np.random.default_rng(case.seed), _REACH.get(traits.out_dtype, _USUAL_REACH)

    def filled(buffer: Buffer) -> NDArray[np.float64]:
        most = reach if buffer.dtype in (traits.dtype, traits.out_dtype) else _USUAL_REACH
        values = random.integers(-most, most + 1, buffer.stored, np.int16).astype(np.float64)
        buffer.fill(values)
        return values

    # A plan keeps to the kernel that was drawn. `gemm` would read a vector in another layout, and compile again.
    plan = jitgemm.plan(problem, config=case.config, sm_count=case.sm_count, dynamic=case.dynamic)
    a = Buffer((batch, m, k), traits.dtype, case.a, NAN, device)
    b = Buffer((batch, k, n), traits.dtype, case.b, NAN, device)
    out = Buffer((batch, m, n), traits.out_dtype, case.out, UNWRITTEN, device)
    expected = np.zeros((batch, m, n))
    expected += case.alpha * (filled(a) @ filled(b))
    c = bias = workspace = None
    if traits.c_dtype:
        c = Buffer((batch, m, n), traits.c_dtype, case.c, NAN, device) if case.c else out
        if case.beta:  # otherwise it stays poison, and must not be read
            expected += case.beta * filled(c)
    if traits.bias_dtype:
        bias = Buffer((1, 1, n), traits.bias_dtype, _PACKED, NAN, device)
        expected += filled(bias)
    if traits.activation:
        np.maximum(expected, 0, out=expected)
    if plan.workspace_bytes:
        workspace = Buffer((1, 1, plan.workspace_bytes), "int8", _PACKED, NAN, device)

    for buffer in {a, b, out, c, bias, workspace}:
        if buffer:
            buffer.upload()
    plan(
        a.array,
        b.array,
        out.array,
        c=c.array if c else None,
        bias=bias.array.pointer if bias else None,
        workspace=workspace.array.pointer if workspace else None,
        alpha=case.alpha,
        beta=case.beta,
        stream=0,
    )
    driver.call("cuStreamSynchronize", 0)

    bits, strays = out.download()
    faults = (
        _mismatch(bits, to_bits(expected, out.dtype), out.dtype),
        _trespass("out", strays),
        workspace and _trespass("the workspace", workspace.download()[1]),
    )
    return "; ".join(fault for fault in faults if fault) or None


def _mismatch(bits: NDArray[Any], expected: NDArray[Any], dtype: str) -> str | None:
    differs = bits != expected
    if not DTYPES[dtype].is_integer:
        differs &= (bits | expected) << 1 != 0  # the sign of a zero depends on the order of its sum
    if not differs.any():
        return None
    wrong = np.argwhere(differs)
    first, low, high = tuple(wrong[0].tolist()), wrong.min(axis=0), wrong.max(axis=0)
    unwritten = set(bits[first].tobytes()) == {UNWRITTEN}
    found = "was not written" if unwritten else f"is {from_bits(bits, dtype)[first]}"
    return (
        f"{len(wrong):,} of {bits.size:,} elements are wrong, in rows {low[1]} to {high[1]} and columns {low[2]} to "
        f"{high[2]}: out{list(first)} {found}, and should be {from_bits(expected, dtype)[first]}"
    )


def _trespass(name: str, offsets: list[int]) -> str | None:
    if not offsets:
        return None
    return f"{len(offsets):,} bytes outside {name} were written, the first at {offsets[0]:+,} from its address"
