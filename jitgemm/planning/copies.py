"""The launches round a GEMM that gather, unpack or quantise an operand, and where in the workspace they leave it."""

from collections.abc import Sequence

from jitgemm.kernels.copies import CTAS_PER_SM, THREADS
from jitgemm.kernels.family import Kernel
from jitgemm.kernels.quantiser import quantisers
from jitgemm.planning.grid import Schedule
from jitgemm.planning.launch import Copy, Launch, multiplying, workspace_of
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import DTYPES, SCALE_BLOCK
from jitgemm.spec.operands import Matrix
from jitgemm.spec.packing import BLOCK_K
from jitgemm.spec.problem import Problem
from jitgemm.spec.quantising import RESULT_CODES
from jitgemm.spec.target import Target

Launches = tuple[Launch, ...]

_ALIGNMENT = 256  # bytes
_LINE_BYTES = 128  # so that a copy's lines do not straddle the L2's

_BLOCKS_PER_WARP = 4
_LEAST_WARPS = 2  # that have work in a CTA


def padded_rows(dtype: str, count: int, rows: int, columns: int) -> Matrix:
    pitch = columns + -columns % (_LINE_BYTES // DTYPES[dtype].bytes)
    return Matrix(dtype, count, rows, columns, rows * pitch * (count > 1), pitch, 1)


def aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def placed(operand: str, matrix: Matrix, after: int) -> Copy:
    dtype, count, rows, columns, batch_stride, row_stride, column_stride = matrix
    elements = (count - 1) * batch_stride + max(1, rows * row_stride, columns * column_stride)
    offset = aligned(after)
    return Copy(operand, matrix, offset, offset + elements * DTYPES[dtype].bytes)


def _with(launches: Sequence[Launch], *copies: Copy) -> Launches:
    return tuple(launch._replace(copies=(*launch.copies, *copies)) for launch in launches)


def after_packed_copies(kernels: list[Kernel], launches: Launches, problem: Problem, shares_b: bool) -> Launches:
    before: list[Launch] = []
    for kernel in kernels:
        lines, per_thread = (problem.m, 1) if kernel.copies == "a" else (problem.n, BLOCK_K // 4)
        count = 1 if shares_b and kernel.copies == "b" else problem.batch
        written = placed("out", padded_rows(problem.dtype, count, lines, problem.k), workspace_of(launches))
        ctas = max(1, min(ceil_div(lines * problem.k, per_thread * THREADS), 2**16))
        before.append(Launch(kernel, Schedule(count, ctas, 1, 1), launches[0].sm_cap, False, copies=(written,)))
        matrix = written.matrix if kernel.copies == "a" else written.matrix.transposed
        launches = _with(launches, written._replace(operand=kernel.copies, matrix=matrix))
    return (*before, *launches)


def quantising(
    kernels: Sequence[Kernel], x: Matrix, scaling: str, target: Target, sm_cap: int | None, **fields: int
) -> Launches:
    """Those that quantise `a` into `out` and `scale_out`. `fields` are further ones of their `Arguments`."""
    rows, columns, tiles_per_cta = x.rows, 1, 1
    if scaling == "tensor":  # even an empty one has a scale
        rows = max(1, min(rows, CTAS_PER_SM * target.sm_count // max(1, x.batch)))
    elif scaling == "block" and fields.get("square_blocks"):
        rows, columns = ceil_div(rows, SCALE_BLOCK), ceil_div(x.columns, SCALE_BLOCK)
    elif scaling == "block":
        columns, tiles_per_cta = ceil_div(x.columns, _BLOCKS_PER_WARP * SCALE_BLOCK), _LEAST_WARPS
    schedule = Schedule(x.batch, rows, columns, 1)
    details = {"tiles_per_cta": tiles_per_cta, "scratch_bytes": 4 * schedule.tiles * (scaling == "tensor")}
    return tuple(
        Launch(kernel, schedule, sm_cap, False, fields=tuple(fields.items()))._replace(**details)  # type: ignore[arg-type]
        for kernel in kernels
        if schedule.tiles
    )


def quantisers_of_a(problem: Problem, target: Target) -> tuple[Kernel, ...]:
    if not problem.quantize_a:
        return ()
    codes = problem.multiplied.dtype if problem.n else str(problem.b_dtype)  # with no N, it stands for `quantize`
    return quantisers(problem.dtype, codes, str(problem.scaling), problem.grouping, target)


def quantisers_of_out(problem: Problem, target: Target) -> tuple[Kernel, ...]:
    if not problem.quantize_out:
        return ()
    return quantisers(problem.traits.out_dtype, RESULT_CODES, "block", problem.grouping, target)


def after_quantising(launches: Launches, problem: Problem, target: Target) -> Launches:
    count, m, k, scaling = 1 if problem.stacked else problem.batch, problem.m, problem.k, str(problem.scaling)
    codes, gemm = padded_rows(problem.multiplied.dtype, count, m, k), multiplying(launches)
    # A tile's block scales are loaded fastest where they are neighbours.
    blocks, pitch = ceil_div(k, SCALE_BLOCK) if scaling == "block" else 1, m + -m % 4
    strides = (0, 0, 0) if scaling == "tensor" else (blocks * pitch * (count > 1), 1, pitch)
    fields = {"group_count": problem.batch} if problem.grouping else {}
    before = quantising(quantisers_of_a(problem, target), codes, scaling, target, gemm.sm_cap, **fields)
    is_early = gemm.constant_b and gemm.kernel.ctas_per_sm == 1
    before = tuple(each._replace(constant_b=is_early) for each in before)
    of_codes = placed("a", codes, workspace_of((*before, *launches)))
    of_scales = placed("scale_a", Matrix("fp32", count, m, blocks, *strides), of_codes.end)
    written = of_codes._replace(operand="out"), of_scales._replace(operand="scale_out")
    return (*_with(before, *written), *_with(launches, of_codes, of_scales))


def before_quantising(launches: Launches, problem: Problem, target: Target) -> Launches:
    count = 1 if problem.stacked else problem.batch
    result = placed(
        "out", padded_rows(problem.traits.out_dtype, count, problem.m, problem.out_columns), workspace_of(launches)
    )
    fields = {"group_count": problem.batch} if problem.grouping else {}
    after = quantising(quantisers_of_out(problem, target), result.matrix, "block", target, launches[0].sm_cap, **fields)
    earlier = tuple(launch for launch in launches if launch.kernel.copies)
    return (*earlier, *_with(launches[len(earlier) :], result), *_with(after, result._replace(operand="a")))
