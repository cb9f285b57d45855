"""Checks that a call's arrays fit together, and reads them as batches of matrices."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

from jitgemm.arrays.view import READ_ONLY, View, packed_strides
from jitgemm.dispatch.epilogue_operands import broadcasts, kinds_of
from jitgemm.dispatch.scales import read_scale, scaling_of
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec import checks, quantising
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.epilogues import epilogue_of, is_gated
from jitgemm.spec.formats import FP8, SCALE_BLOCK, Shape, dtype_name, result_dtype, scale_shapes, varies_along_k
from jitgemm.spec.operands import SLOTS, Matrix, Operands
from jitgemm.spec.packing import Packing
from jitgemm.spec.rows import GROUPINGS, ROW_LAYOUTS
from jitgemm.spec.window import Window

# The operands whose rows are the result's.
_BY_ROW = ("a", "out", "c", "scale_a", "scale_out", *SLOTS)


class Product(NamedTuple):
    """Views that fit together. `out` is there even if it is still to be allocated.

    scale_a lies along (the result's leading dimensions, blocks of K), or with groups along (G, M, blocks of K).
    scale_b is oriented as b is.
    """

    views: Operands[View]
    b_transposed: bool  # whether b is [N, K]
    fields: dict[str, Any]  # those of the problem that the arrays do not tell
    alignment: int = 1  # of the groups' rows
    window: Window | None = None  # for a convolution, whose `a` is NHWC and `b` KRSC
    storage: View | None = None  # a packed `b`'s bytes; its view then describes the values that they stand for
    vector_axes: tuple[int, ...] = ()  # of `out`, from the end: those of size 1 that the caller's result lacks

    @property
    def result(self) -> View:
        """`out`, as the caller has it."""
        out = self.views.out
        kept = [axis for axis in range(-len(out.shape), 0) if axis not in self.vector_axes]
        return out._replace(shape=tuple(out.shape[x] for x in kept), strides=tuple(out.strides[x] for x in kept))

    @property
    def group_count(self) -> int:
        return (self.views.out if self.fields["grouping"] == "k" else self.views.b).shape[0]

    @property
    def in_memory(self) -> Operands[View]:
        """The views of the bytes that a call touches."""
        return self.views._replace(b=self.storage or self.views.b)

    def with_views(self, **views: View) -> "Product":
        return self._replace(views=self.views._replace(**views))


def product_of(
    given: Mapping[str, View],
    linear: bool,
    fields: Mapping[str, Any],
    alignment: int = 1,
    packing: Packing | None = None,
) -> Product:
    """`fields` are the problem's that the call names."""
    if packing:
        a, b = given["a"], values_of(packing, given["b"], given["a"].dtype, linear)
        if a.shape and a.shape[-1] != packing.shape[-1]:
            raise ArgumentError(
                f"{a.name} {list(a.shape)} has K = {a.shape[-1]} but the packed weight {list(packing.shape)} has "
                f"K = {packing.shape[-1]}; it is packed from [N, K], and passed as it is"
            )
        return product_of({**given, "b": b}, linear, {**fields, **packing.fields}, alignment)._replace(
            storage=given["b"]
        )
    if not (linear or fields.get("grouping")) and 1 in (len(given["a"].shape), len(given["b"].shape)):
        return _with_vectors(given, fields)
    a, b, c, bias, scale_a, scale_b = given["a"], given["b"], *map(given.get, ("c", "bias", "scale_a", "scale_b"))
    if (grouping := fields.get("grouping")) is None:
        sums = _linear_shape(a, b) if linear else _gemm_shape(a, b)
        batch = () if linear else sums[:-2]
    else:
        allowed = ROW_LAYOUTS[checks.choice("grouping", grouping, GROUPINGS)].alignments
        alignment = checks.integer("alignment", alignment, allowed[0], allowed[-1])
        sums = _grouped_shape(a, b, given.get("groups"), grouping)
        batch = (sums if grouping == "k" else b.shape)[:1]
    if quantize_a := checks.flag("quantize_a", fields.get("quantize_a", False)):
        quantising.check_dtypes(a.dtype, "packed" if fields.get("b_format") else b.dtype)
    elif a.dtype != b.dtype and not (a.dtype in FP8 and b.dtype in FP8):
        advice = quantising.advice(a.dtype, b.dtype)
        raise ArgumentTypeError(f"{a.name} is {a.dtype} but {b.name} is {b.dtype}; convert one of them{advice}")
    check_one_device(given)
    results, out_dtype = _results(given, sums, fields)
    views = {**given, **results}
    if c and not broadcasts(c.shape, sums):
        raise ArgumentError(f"c must broadcast to the product's shape {list(sums)}, but has shape {list(c.shape)}")
    if bias and bias.shape != sums[-1:] and not (grouping and bias.shape == (*batch, sums[-1])):
        per_group = f" or [G, N] = {[*batch, sums[-1]]}" if grouping else ""
        raise ArgumentError(f"bias must have shape [N] = [{sums[-1]}]{per_group}, not {list(bias.shape)}")

    is_stacked = "G" not in ROW_LAYOUTS[grouping].out
    scaling = scaling_of(fields.get("scaling"), scale_a, scale_b, quantize_a)
    if scaling and scale_b:
        of_a, of_b = scale_shapes(scaling, a.shape[:-1] if linear else a.shape[-2:-1], sums[-1], a.shape[-1])
        cuts_k = grouping == "k" and varies_along_k(scaling)
        if scale_a:
            views["scale_a"] = read_scale(scale_a, scaling, of_a, batch, -1, cuts_k or is_stacked)
        views["scale_b"] = read_scale(
            scale_b, scaling, of_b[::-1] if linear else of_b, batch, -1 if linear else -2, cuts_k
        )
    operands = kinds_of(given, fields.get("activation"), views["out"].shape, batch[0] if is_stacked else None)
    settled = {**fields, "scaling": scaling, "grouping": grouping, "out_dtype": out_dtype, "operands": operands}
    return Product(Operands(**views), linear, settled, alignment)


def _with_vectors(given: Mapping[str, View], fields: Mapping[str, Any]) -> Product:
    """As in torch.matmul, a vector is one row of `a` or one column of `b`, and the result lacks that dimension."""
    a, b = given["a"], given["b"]
    shape, axes = _gemm_shape(a, b), (*[-1] * (len(b.shape) == 1), *[-2] * (len(a.shape) == 1))
    if fields.get("quantize_out"):
        raise ArgumentError("quantize_out takes matrices; give the vector a dimension of 1")
    of_result = _results(given, shape, fields)[0]["out"].shape if -1 not in axes else shape
    views = {**given, "a": a if -2 not in axes else _widened(a, -2), "b": b if -1 not in axes else _widened(b, -1)}
    for name in (name for name in ("out", "c", *SLOTS) if name in given):
        view, wanted = given[name], shape if name == "c" else of_result
        if view.shape != wanted and (name == "out" or not broadcasts(view.shape, wanted)):
            verb = "have" if name == "out" else "broadcast to"
            raise ArgumentError(f"{view.name} must {verb} the shape {list(wanted)}, but has shape {list(view.shape)}")
        for axis in axes:
            views[name] = _widened(views[name], axis) if len(views[name].shape) >= -axis - 1 else views[name]
    return product_of(views, False, fields)._replace(vector_axes=axes)


def _widened(view: View, axis: int) -> View:
    """With a dimension of size 1 at `axis`, which is negative."""
    at = len(view.shape) + axis + 1
    stride = math.prod((*view.shape[at : at + 1], *view.strides[at : at + 1]))
    return view._replace(
        shape=(*view.shape[:at], 1, *view.shape[at:]), strides=(*view.strides[:at], stride, *view.strides[at:])
    )


def check_one_device(views: Mapping[str, View]) -> None:
    for view in views.values():
        if view.device != (a := views["a"]).device:
            raise ArgumentError(f"{a.name} is on GPU {a.device} but {view.name} on GPU {view.device}; move one of them")


def values_of(packing: Packing, storage: View, dtype: str, linear: bool) -> View:
    """A packed weight is [N, K] wherever it is passed, so a call that takes [K, N] gets its transpose."""
    if (
        storage.shape != (packing.nbytes,)
        or storage.strides != (1,)
        or storage.dtype != "int8"
        or storage.address_offset
    ):
        raise ArgumentError(f"{storage}, which is not the memory of a packed weight of shape {list(packing.shape)}")
    values = storage._replace(shape=packing.shape, strides=packed_strides(packing.shape), dtype=dtype)
    return values if linear else transposed(values)


def _results(given: Mapping[str, View], shape: Shape, fields: Mapping[str, Any]) -> tuple[dict[str, View], str]:
    """The arrays that a call writes, and the dtype that its epilogue rounds to. `shape` is the product's."""
    a, out, wanted = given["a"], given.get("out"), fields.get("out_dtype")
    if is_gated(activation := fields.get("activation")):
        if shape[-1] % 2:
            raise ArgumentError(
                f"{epilogue_of(activation).title} needs an even N, the gate's columns and as many more, but "
                f"{given['b'].name} has N = {shape[-1]}"
            )
        shape = (*shape[:-1], shape[-1] // 2)
    wanted = None if wanted is None else dtype_name("out_dtype", wanted)
    if checks.flag("quantize_out", fields.get("quantize_out", False)):
        of_scales = (*shape[:-1], ceil_div(shape[-1], SCALE_BLOCK))
        return quantised_results(given, shape, quantising.RESULT_CODES, of_scales), result_dtype(a.dtype, wanted)
    dtype = result_dtype(a.dtype, wanted or (out and out.dtype))
    if out and out.shape == shape and out.dtype != dtype:
        raise ArgumentTypeError(f"out is {out.dtype} but out_dtype is {dtype}; drop out_dtype, or make them agree")
    return {"out": written(out, "out", shape, dtype, a.device)}, dtype


def quantised_results(given: Mapping[str, View], shape: Shape, codes: str, of_scales: Shape) -> dict[str, View]:
    return {
        "out": written(given.get("out"), "out", shape, codes, given["a"].device),
        "scale_out": written(given.get("scale_out"), "out's scales", of_scales, "fp32", given["a"].device),
    }


def written(view: View | None, name: str, shape: Shape, dtype: str, device: int) -> View:
    view = view or View(name, shape, packed_strides(shape), dtype, device)
    if view.shape != shape:
        raise ArgumentError(f"{name} must have the result's shape {list(shape)}, not {list(view.shape)}")
    if view.dtype != dtype:
        raise ArgumentTypeError(f"{name} must be {dtype}, not {view.dtype}")
    if view.flags & READ_ONLY:
        raise ArgumentError(f"{name} is read-only; pass a writable array")
    return view


def _grouped_shape(a: View, b: View, groups: View | None, grouping: str) -> tuple[int, ...]:
    if not groups:
        raise ArgumentTypeError("the groups must be an int32 array, not None")
    way = "axis='k'" if grouping == "k" else grouping
    rows = ROW_LAYOUTS[grouping]
    for view, axes in ((a, rows.a), (b, rows.b), (groups, rows.groups)):
        if len(view.shape) != len(axes):
            raise ArgumentError(
                f"with {way}, {view.name} must be [{', '.join(axes)}], but has shape {list(view.shape)}"
            )
    _check_k(a, b, "for weights stored as [G, N, K], swap their last two axes")
    (entries,) = groups.shape
    if grouping == "k":
        return entries, a.shape[0], b.shape[1]
    if grouping == "counts" and a.shape[0] != b.shape[0]:
        raise ArgumentError(f"a has {a.shape[0]} groups but b has {b.shape[0]}; they must be equal")
    needed, each = (a.shape[0], "row of a") if grouping == "indices" else (b.shape[0], "matrix of b")
    if entries != needed:
        hint = "; leave out the leading 0" if grouping == "offsets" and entries == needed + 1 else ""
        raise ArgumentError(f"{groups.name} must have {needed} entries, one for each {each}, not {entries}{hint}")
    return (*a.shape[:-1], b.shape[-1])


def _gemm_shape(a: View, b: View) -> tuple[int, ...]:
    for view, form in ((a, "[..., M, K] or [K]"), (b, "[..., K, N] or [K]")):
        if not view.shape:
            raise ArgumentError(f"{view.name} must be {form}, but has shape []")
    _check_k(a, b, "for a weight stored as [N, K], pass b.T or use linear")
    pairs = list(zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1))[::-1]
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        of_a, of_b = ("x".join(map(str, view.shape[:-2])) for view in (a, b))
        raise ArgumentError(f"a has a batch of {of_a} but b of {of_b}; each size must be equal, or one must be 1")
    return (*(y if x == 1 else x for x, y in pairs), *a.shape[-2:-1], *b.shape[1:][-1:])


def _check_k(a: View, b: View, if_transposed: str) -> None:
    if (k := a.shape[-1]) != (of_b := b.shape[-2:][0]):
        hint = f"; {if_transposed}" * (k == b.shape[-1])
        raise ArgumentError(f"a {list(a.shape)} has K = {k} but b {list(b.shape)} has K = {of_b}{hint}")


def _linear_shape(x: View, weight: View) -> tuple[int, ...]:
    if not x.shape or len(weight.shape) != 2:
        raise ArgumentError(
            f"x must be [..., K] and weight [N, K], but their shapes are {list(x.shape)} and {list(weight.shape)}"
        )
    if x.shape[-1] != weight.shape[1]:
        raise ArgumentError(
            f"x {list(x.shape)} has K = {x.shape[-1]} but weight {list(weight.shape)}, which is [N, K], has "
            f"K = {weight.shape[1]}"
        )
    return (*x.shape[:-1], weight.shape[0])


def readings(product: Product) -> Iterator[Operands[Matrix]]:
    """Each way to read the leading dimensions as one batch and one M, the one with the longest M first."""
    _, b, out, _, bias, _, scale_b, groups, *_ = product.views
    if groups:
        if bias and len(bias.shape) == 2:  # one row for each group
            bias = bias._replace(shape=(bias.shape[0], 1, bias.shape[1]), strides=(bias.strides[0], 0, bias.strides[1]))
        yield Operands._make(view and matrix_of(view) for view in product.views._replace(bias=bias))
        return
    if product.b_transposed:
        b, scale_b = transposed(b), scale_b and transposed(scale_b)
    rank = max(2, len(out.shape))
    leading, n = (1, *out.shape)[-rank:-1], b.shape[-1]
    by_row = {name: view for name in _BY_ROW if (view := getattr(product.views, name))}
    by_batch = {name: view for name, view in (("b", b), ("scale_b", scale_b)) if view}
    strides = {name: broadcast_strides(view, rank) for name, view in (by_row | by_batch).items()}
    # Rows can only be stacked where they meet the same b, and the same scales if those are not by row.
    fixed = [*by_batch, *["scale_a"] * (product.fields["scaling"] == "tensor" and "scale_a" in by_row)]

    for split in range(rank - 1):
        if any(any(strides[name][split:-2]) for name in fixed):
            continue
        batch, m, matrices = math.prod(leading[:split]), math.prod(leading[split:]), {}
        for name, view in (by_row | by_batch).items():
            own = strides[name]
            outer = merged_stride(leading[:split], own[:split])
            rows, row = (
                (view.shape[-2], own[-2]) if name in by_batch else (m, merged_stride(leading[split:], own[split:-1]))
            )
            if outer is None or row is None:
                break
            columns = n if name == "c" else (1, *view.shape)[-1]
            matrices[name] = Matrix(view.dtype, batch, rows, columns, outer, row, own[-1])
        else:
            yield Operands(**matrices, bias=bias and matrix_of(bias))


def matrix_of(view: View) -> Matrix:
    batch, rows, columns = (1, 1, 1, *view.shape)[-3:]
    return Matrix(view.dtype, batch, rows, columns, *broadcast_strides(view, 3))


def transposed(view: View) -> View:
    """With its last two dimensions swapped."""
    shape, strides = ((*each[:-2], *each[:-3:-1]) for each in (view.shape, view.strides))
    return view._replace(shape=shape, strides=strides)


def broadcast_strides(view: View, rank: int) -> tuple[int, ...]:
    own = tuple(stride if extent > 1 else 0 for extent, stride in zip(view.shape, view.strides, strict=True))
    return (0,) * (rank - len(own)) + own


def merged_stride(extents: Sequence[int], strides: tuple[int, ...]) -> int | None:
    """The stride of these dimensions taken as one, or None if their elements are not evenly spaced."""
    real = [(extent, stride) for extent, stride in zip(extents, strides, strict=True) if extent > 1]
    if any(outer != extent * stride for (_, outer), (extent, stride) in pairwise(real)):
        return None
    return real[-1][1] if real else 0
