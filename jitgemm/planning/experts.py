"""An expert layer's launches: a sort, two grouped GEMMs and a weighted sum, and the workspace between them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from jitgemm.kernels.copies import THREADS
from jitgemm.kernels.family import Kernel
from jitgemm.kernels.quantiser import quantisers
from jitgemm.kernels.routing import COMBINED_COLUMNS, MOST_SORTERS, combiner, quantising_sorter, sorter
from jitgemm.planning.copies import (
    Launches,
    aligned,
    padded_rows,
    placed,
    quantisers_of_a,
    quantisers_of_out,
    quantising,
)
from jitgemm.planning.grid import Schedule
from jitgemm.planning.launch import Copy, Launch, check_tiles, multiplying
from jitgemm.planning.resolve import kernels_for, resolve
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import SCALE_BLOCK
from jitgemm.spec.operands import FULL_ALIGNMENT, Matrix
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem, RoutedProblem
from jitgemm.spec.quantising import RESULT_CODES, codes_for
from jitgemm.spec.target import Target

# Unsorted, an expert's weights are read once for each of its routes. The DRAM moves this much while a sort runs.
_BYTES_PER_SORT = 3 << 20
_MOST_UNSORTED = 32  # routes


class Layer(NamedTuple):
    """Its launches, by the arrays that they take. The first may be missing."""

    sort: Launches
    gate_up: Launches
    down: Launches
    combine: Launches

    @property
    def launches(self) -> Launches:
        return (*self.sort, *self.gate_up, *self.down, *self.combine)


def sorts(layer: Problem) -> bool:
    if layer.quantize_a or layer.weighted_input or layer.m * (top_k := layer.top_k or 1) > _MOST_UNSORTED:
        return True
    everywhere = max(layer.batch, layer.global_experts or 0)
    repeats = layer.m * (layer.m - 1) / 2 * top_k * top_k * layer.batch / everywhere**2
    bits = layer.blocks.known.bits if layer.blocks else 16
    return repeats * (layer.n + layer.out_columns) * layer.k * bits / 8 > _BYTES_PER_SORT


def halves_of(layer: Problem, options: Options) -> tuple[RoutedProblem, RoutedProblem, Options]:
    """The two GEMMs, and the options that both are planned with."""
    routes, everywhere = layer.m * (layer.top_k or 1), max(layer.batch, layer.global_experts or 0)
    here = max(1, routes * layer.batch / everywhere)
    chosen = layer.batch * (1 - (1 - min(1, (layer.top_k or 1) / everywhere)) ** layer.m)
    groups = max(1, round(chosen if sorts(layer) else here))
    both: dict[str, Any] = {"batch": layer.batch, "grouping": "offsets", "expected_groups": groups}
    both |= {name: getattr(layer, name) for name in ("b_dtype", "b_format", "group_size", "fast_accumulation")}
    # A tensor's scale would let one token change the others, so activations get a scale for each row.
    both |= {"out_dtype": layer.dtype, "scaling": "row" if layer.scaling == "tensor" else layer.scaling}
    codes, by_blocks = layer.b_dtype and codes_for(layer.b_dtype), layer.scaling == "block"
    first = RoutedProblem(
        routes,
        layer.n,
        layer.k,
        codes or layer.dtype,
        routing="gate_up",
        weighs_rows=layer.weighted_input,
        quantize_out=by_blocks,
        align_a=FULL_ALIGNMENT if codes else layer.align_a,
        align_out=FULL_ALIGNMENT,
        **{name: getattr(layer, name) for name in ("activation", "operands", "bias_dtype", "layout_b", "align_b")},
        **both,
    )
    second = RoutedProblem(
        routes,
        layer.k,
        layer.out_columns,
        RESULT_CODES if by_blocks else layer.dtype,
        routing="down",
        quantize_a=layer.quantize_a and not by_blocks,
        bias_dtype=layer.down_bias_dtype,
        layout_b=layer.layout_down or layer.layout_b,
        align_a=FULL_ALIGNMENT,
        align_b=layer.align_down,
        align_out=FULL_ALIGNMENT,
        **both,
    )
    return (
        first,
        second,
        replace(
            options,
            expected_m=options.expected_m or round(here / groups),
            constant_b=False,
            dynamic="m" + options.dynamic,
        ),
    )


def resolve_layer(layer: Problem, target: Target, options: Options) -> Layer:
    if layer.is_empty:
        return Layer((), (), (), ())
    first, second, options = halves_of(layer, options)
    gate_up, down = resolve(first, target, options), resolve(second, target, options)
    routes, cap, is_sorted = first.m, gate_up[0].sm_cap, sorts(layer)
    fields = {"routes": routes, "top_k": layer.top_k or 1, "group_count": layer.batch, "sorted": is_sorted}
    fields |= {"runs": min(routes, layer.batch) if is_sorted else routes, "weighted_input": layer.weighted_input}

    # What only the first GEMM reads comes last, and the second writes its results over it. The tables are those of
    # templates/common/routes.cuh.j2.
    hidden = _rows_and_scales(second.dtype, routes, second.k, first.quantize_out and "block", 0, True)
    lasting, passing = is_sorted * (2 * layer.batch + routes), is_sorted * (1 + layer.weighted_input) * routes
    tables = placed("groups", Matrix("int32", 1, 1, lasting + passing, 0, 0, 1), hidden[-1].end)
    tokens = _rows_and_scales(first.dtype, layer.m, layer.k, first.scaling, tables.end) if first.scaling else ()
    results = placed("out", padded_rows(layer.dtype, 1, routes, layer.k), tables.offset + 4 * lasting)

    sort: Launches = ()
    if tokens:
        sort = quantising([_sorter(first, target)], tokens[0].matrix, str(first.scaling), target, cap)
    elif is_sorted:
        ctas = min(MOST_SORTERS, ceil_div(routes, THREADS))
        sort = (Launch(_sorter(first, target), Schedule(1, ctas, 1, 1), cap, False),)
    # The first GEMM has waited for all earlier work, so the second may read its routes and its weight at once.
    if (gemm := multiplying(down)).kernel.traits.b_format == layer.b_format:
        down = tuple(each._replace(constant_b=True) if each is gemm else each for each in down)
    tiles = Schedule(1, layer.m, ceil_div(layer.k, COMBINED_COLUMNS), 1)
    combine = (Launch(combiner(layer.dtype, target.arch), tiles, cap, False, tiles_per_cta=2),)
    check_tiles(combine, layer.m, layer.k)

    def within(launches: Launches, after: int, *copies: Copy) -> Launches:
        return tuple(_within(each, after, (tables, *copies), fields) for each in launches)

    return Layer(
        within(sort, 0, *_written(tokens)),
        within(gate_up, (tables, *tokens)[-1].end, *tokens, *_written(hidden)),
        within(down, results.end, *hidden, results),
        within(combine, 0, results._replace(operand="a")),
    )


def layer_kernels(layer: Problem, target: Target, options: Options) -> Iterator[Kernel]:
    """Every kernel that the layer can launch, whatever its tokens and its cap on SMs."""
    resolve_layer(layer, target, options)  # raises what a call would
    *halves, options = halves_of(layer, options)
    yield from (_sorter(halves[0], target), combiner(layer.dtype, target.arch))
    for half in halves:
        yield from (*quantisers_of_a(half, target), *quantisers_of_out(half, target))
        yield from kernels_for(half, target, options).kernels


def _sorter(first: Problem, target: Target) -> Kernel:
    if not first.scaling:
        return sorter(target.arch)
    quantisers(str(first.out_dtype), first.dtype, first.scaling, None, target)  # raises on a GPU that cannot
    return quantising_sorter(str(first.out_dtype), first.dtype, first.scaling, target.arch)


def _rows_and_scales(
    dtype: str, rows: int, columns: int, scaling: Any, after: int, by_columns: bool = False
) -> tuple[Copy, ...]:
    """A GEMM's `a`. A tile's scales load fastest `by_columns`, unless its rows are gathered."""
    values = placed("a", padded_rows(dtype, 1, rows, columns), after)
    blocks = ceil_div(columns, SCALE_BLOCK) if scaling == "block" else 1
    strides = (1, rows + -rows % 4) if by_columns else (blocks, 1)
    return (values, placed("scale_a", Matrix("fp32", 1, rows, blocks, 0, *strides), values.end))[: 1 + bool(scaling)]


def _written(copies: tuple[Copy, ...]) -> Iterator[Copy]:
    return (each._replace(operand=name) for each, name in zip(copies, ("out", "scale_out"), strict=False))


def _within(launch: Launch, after: int, copies: tuple[Copy, ...], fields: dict[str, int]) -> Launch:
    """With its own copies moved to `after`, and the layer's for the other operands."""
    start = aligned(after)
    own = (each._replace(offset=start + each.offset, end=start + each.end) for each in launch.copies)
    by_operand = {each.operand: each for each in (*copies, *own)}
    more = fields if launch.kernel.traits.routing else {}
    return launch._replace(copies=tuple(by_operand.values()), fields=(*launch.fields, *more.items()))
