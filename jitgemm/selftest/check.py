"""Runs one case of the self-test on the GPU, and compares it with the exact result."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitgemm.arrays.array import Array
from jitgemm.dispatch.plan import Plan
from jitgemm.gpu import driver
from jitgemm.gpu.streams import LEGACY_STREAM
from jitgemm.selftest.cases import Case, Placement
from jitgemm.selftest.convolutions import as_images, convolved, lines_of
from jitgemm.selftest.memory import NAN, UNWRITTEN, Buffer, from_bits, to_bits
from jitgemm.spec.formats import DTYPES, SCALE_BLOCK, scale_shapes
from jitgemm.spec.options import Options
from jitgemm.spec.rows import ROW_LAYOUTS
from jitgemm.testing.groups import groups_of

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
    plan = Plan(
        problem, driver.device(device).target, Options(config=case.config, sm_count=case.sm_count, dynamic=case.dynamic)
    )
    # The groups cut up some operands, which are then single matrices.
    cuts_k = problem.grouping == "k"
    of_a, of_b, of_out = (1 if is_cut else batch for is_cut in (traits.stacked or cuts_k, cuts_k, traits.stacked))
    a = Buffer(lines_of(problem) if problem.window else (of_a, m, k), traits.dtype, case.a, NAN, device)
    b = Buffer((of_b, k, n), traits.b_dtype, case.b, NAN, device)
    out = Buffer((of_out, m, n), traits.out_dtype, case.out, UNWRITTEN, device)
    left, right, terms = filled(a), filled(b), np.zeros((batch, 1, n))
    c = bias = workspace = scale_a = scale_b = groups = None
    if case.scales:
        (rows_a, columns_a), (rows_b, columns_b) = scale_shapes(problem.scaling, (m,), n, k)
        scale_a = Buffer((of_a, rows_a, columns_a), "fp32", case.scales[0], NAN, device)
        scale_b = Buffer((of_b, rows_b, columns_b), "fp32", case.scales[1], NAN, device)
        by_block = problem.scaling == "block"
        left = left * _filled_scales(scale_a, random, {2: k} if by_block else {})
        right = right * _filled_scales(scale_b, random, {1: k, 2: n} if by_block else {})
    if traits.c_dtype:
        c = Buffer((of_out, m, n), traits.c_dtype, case.c, NAN, device) if case.c else out
        if case.beta:  # otherwise it stays poison, and must not be read
            terms = terms + case.beta * filled(c)
    if traits.bias_dtype:
        bias = Buffer((1, 1, n), traits.bias_dtype, _PACKED, NAN, device)
        terms = terms + filled(bias)
    pieces = [(index, slice(m), slice(k)) for index in range(batch)]
    if problem.grouping:
        groups = Buffer((1, 1, len(case.groups)), "int32", _PACKED, NAN, device)
        groups.fill(np.array(case.groups))
        alignment = ROW_LAYOUTS["indices"].alignments[0] if problem.grouping == "indices" else 1
        pieces = groups_of(problem.grouping, case.groups, batch, m, k, alignment)

    expected = out.bits  # rows of no group stay as they are
    if not problem.window:
        left, right = np.broadcast_to(left, (batch, m, k)), np.broadcast_to(right, (batch, k, n))
    terms = np.broadcast_to(terms, (batch, m, n))
    for index, rows, depth in pieces:
        sums = convolved(problem, left, right) if problem.window else left[index, rows, depth] @ right[index, depth]
        sums = case.alpha * sums + terms[index, rows]
        expected[index % of_out, rows] = to_bits(np.maximum(sums, 0) if traits.activation else sums, out.dtype)
    if plan.workspace_bytes:
        workspace = Buffer((1, 1, plan.workspace_bytes), "int8", _PACKED, NAN, device)

    for buffer in {a, b, out, c, bias, workspace, scale_a, scale_b, groups}:
        if buffer:
            buffer.upload()

    def passed(buffer: Buffer | None, is_cut: bool) -> Array | None:
        return (buffer.matrix if is_cut else buffer.array) if buffer else None

    arrays = [passed(a, traits.stacked or cuts_k), passed(b, cuts_k), *(passed(x, traits.stacked) for x in (out, c))]
    if problem.window:
        arrays = as_images(problem, a.array, b.array, *arrays[2:])
    plan(
        *arrays[:3],
        c=arrays[3],
        scale_a=passed(scale_a, traits.stacked or cuts_k),
        scale_b=passed(scale_b, cuts_k),
        groups=groups.array.pointer if groups else None,
        bias=bias.array.pointer if bias else None,
        workspace=workspace.array.pointer if workspace else None,
        alpha=case.alpha,
        beta=case.beta,
        stream=0,
    )
    driver.call("cuStreamSynchronize", LEGACY_STREAM)

    bits, strays = out.download()
    faults = (
        _mismatch(bits, expected, out.dtype),
        _trespass("out", strays),
        workspace and _trespass("the workspace", workspace.download()[1]),
    )
    return "; ".join(fault for fault in faults if fault) or None


def _filled_scales(buffer: Buffer, random: np.random.Generator, extents: dict[int, int]) -> NDArray[np.float64]:
    """Powers of two, which keep the sums exact. Each is repeated to fill its block along the axes in `extents`."""
    values = random.choice(np.array([0.5, 1, 2]), buffer.stored)
    buffer.fill(values)
    for axis, extent in extents.items():
        values = values.take(np.arange(extent) // SCALE_BLOCK, axis)
    return values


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
