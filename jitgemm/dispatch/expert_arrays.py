"""Checks that the arrays of an expert layer fit together, and reads them as a problem and its matrices."""

from collections.abc import Mapping
from math import gcd
from typing import Any, NamedTuple

from jitgemm.arrays.view import Signature, View, view_of
from jitgemm.dispatch.epilogue_operands import broadcasts, name_of, slot_names
from jitgemm.dispatch.layouts import alignment_as, layout_of
from jitgemm.dispatch.product import check_one_device, matrix_of, transposed, values_of, written
from jitgemm.dispatch.scales import read_scale
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec import checks
from jitgemm.spec.epilogues import is_gated
from jitgemm.spec.formats import DTYPES, SCALINGS, TERM_DTYPES, scale_shapes
from jitgemm.spec.operand_kinds import kind_of
from jitgemm.spec.operands import FULL_ALIGNMENT, Matrix, Operands
from jitgemm.spec.packing import Packing
from jitgemm.spec.problem import Problem

WEIGHTS = ("gate_up", "down")
OPTIONAL = ("gate_up_bias", "down_bias", "gate_up_scale", "down_scale", "expert_map", "addend")
FIELDS = ("activation", "scaling", "fast_accumulation", "weighted_input")

_IDS = ("int32", "int64")

# The wgmma kernels count 16-byte units of x in 32 bits. Those for the least alignment have no such limit.
_MOST_GATHERED_BYTES = 2**36


class LayerArrays(NamedTuple):
    problem: Problem
    views: dict[str, View]  # of the bytes that the call touches, with `out` even if it is still to be allocated
    matrices: dict[str, Operands[Matrix]]  # for each part of a `Layer`
    fields: dict[str, int]  # those of the kernels' `Arguments` that describe the routes


def layer_arrays(
    signatures: Mapping[str, Signature], packings: Mapping[str, Packing], keywords: Mapping[str, Any]
) -> LayerArrays:
    activation = keywords.get("activation")
    views = {name: view_of(name_of(name, activation), each) for name, each in signatures.items()}
    x = views["x"]
    check_one_device({"a": x, **views})
    gate_up, down = (
        values_of(packings[name], views[name], x.dtype, True) if name in packings else views[name] for name in WEIGHTS
    )
    _check_weights(x, gate_up, down, is_gated(activation))
    (tokens, hidden), (experts, n, _) = x.shape, gate_up.shape
    views["out"] = written(views.get("out"), "out", x.shape, x.dtype, x.device)
    if (addend := views.get("addend")) and (addend.shape, addend.dtype) != (x.shape, x.dtype):
        raise ArgumentError(
            f"addend must be {x.dtype} of shape {list(x.shape)}, as x is, not {addend.dtype} of {list(addend.shape)}"
        )

    routes = _routes(views, tokens)
    fields: dict[str, Any] = {name: keywords[name] for name in FIELDS if name in keywords} | _formats(
        x, gate_up, down, packings, views
    )
    fields |= {"top_k": views["expert_ids"].shape[1], "global_experts": routes.get("global_experts")}
    fields["operands"], operands = _operands(views, activation, (experts, 1, down.shape[2]))
    of_x, out = matrix_of(x), matrix_of(views["out"])
    is_near = tokens * of_x.row_stride * DTYPES[x.dtype].bytes < _MOST_GATHERED_BYTES
    fields["align_a"] = (
        layout_of(of_x, x, "row")[1] if is_near and alignment_as("row", of_x, x) else DTYPES[x.dtype].bytes
    )
    matrices = {}
    for name, weight, suffix in zip(WEIGHTS, (gate_up, down), ("b", "down"), strict=True):
        b = matrix_of(weight := transposed(weight))
        layout, alignment = ("col", None) if packings else layout_of(b, weight, "col")
        fields |= {
            f"layout_{suffix}": layout,
            f"align_{suffix}": alignment if alignment != 0 else DTYPES[b.dtype].bytes,
        }
        scale = _scale(views.get(f"{name}_scale"), keywords.get("scaling"), b)
        matrices[name] = Operands(of_x, b, out, bias=_bias(views.get(f"{name}_bias"), b), scale_b=scale)
    fields |= {
        f"{prefix}bias_dtype": bias.dtype
        for prefix, name in zip(("", "down_"), WEIGHTS, strict=True)
        if (bias := matrices[name].bias)
    }
    if fields["layout_down"] == fields["layout_b"]:
        del fields["layout_down"]
    if fields["align_down"] == gcd(FULL_ALIGNMENT, down.shape[2 if layout == "col" else 1] * DTYPES[down.dtype].bytes):
        del fields["align_down"]  # as if packed
    if fields.get("b_dtype"):  # the quantiser goes through any strides
        del fields["align_a"]
    matrices["gate_up"] = matrices["gate_up"]._replace(**operands)
    matrices["sort"] = matrices["combine"] = Operands(of_x, matrices["down"].b, out, addend and matrix_of(addend))
    return LayerArrays(Problem(tokens, n, hidden, x.dtype, batch=experts, **fields), views, matrices, routes)


def _check_weights(x: View, gate_up: View, down: View, gated: bool) -> None:
    for view, form in ((x, "[T, H]"), (gate_up, f"[E, {'2 * ' * gated}I, H]"), (down, "[E, H, I]")):
        if len(view.shape) != form.count(",") + 1:
            raise ArgumentError(f"{view.name} must be {form}, but has shape {list(view.shape)}")
    hidden, (experts, _, width) = x.shape[1], down.shape
    wanted = (experts, width * (1 + gated), hidden), (experts, hidden, width)
    if (gate_up.shape, down.shape) != wanted:
        is_swapped = gate_up.shape[1] == hidden == down.shape[2]
        raise ArgumentError(
            f"with x of {list(x.shape)} and {'a gated' if gated else 'an ungated'} activation, gate_up must be "
            f"[E, {'2 * ' * gated}I, {hidden}] and down [E, {hidden}, I], but they are "
            f"{list(gate_up.shape)} and {list(down.shape)}"
            + "; for weights that are stored with their inputs first, swap their last two axes"
            * is_swapped
        )


def _formats(
    x: View, gate_up: View, down: View, packings: Mapping[str, Packing], views: Mapping[str, View]
) -> dict[str, Any]:
    scales = [name for name in WEIGHTS if f"{name}_scale" in views]
    if packings:
        kinds = [
            f"{each.format} with group_size={each.group_size}" if (each := packings.get(name)) else "plain"
            for name in WEIGHTS
        ]
        if len({each.blocks for each in packings.values()}) > 1 or len(packings) < len(WEIGHTS):
            raise ArgumentTypeError(f"gate_up is {kinds[0]} but down is {kinds[1]}; pack both in the same way")
        if scales:
            raise ArgumentError(f"a PackedWeight holds its own scales, so leave out {scales[0]}_scale")
        return dict(packings["gate_up"].fields)
    if gate_up.dtype != down.dtype or (gate_up.dtype != x.dtype and DTYPES[gate_up.dtype].bytes > 1):
        raise ArgumentTypeError(
            f"x is {x.dtype}, gate_up {gate_up.dtype} and down {down.dtype}; the weights must both be of x's dtype, "
            "both FP8 or both int8"
        )
    if len(scales) != 2 * (is_quantised := DTYPES[gate_up.dtype].bytes == 1):
        need = "need both gate_up_scale and down_scale" if is_quantised else "take no scales"
        raise ArgumentError(f"weights in {gate_up.dtype} {need}")
    return {"b_dtype": gate_up.dtype} if is_quantised else {}


def _routes(views: Mapping[str, View], tokens: int) -> dict[str, int]:
    ids, weights, mapping = views["expert_ids"], views["expert_weights"], views.get("expert_map")
    if len(ids.shape) != 2 or ids.shape[0] != tokens or weights.shape != ids.shape:
        raise ArgumentError(
            f"expert_ids and expert_weights must both be [T, top_k] with T = {tokens}, but have shapes "
            f"{list(ids.shape)} and {list(weights.shape)}"
        )
    for view, allowed in ((ids, _IDS), (weights, TERM_DTYPES["fp32"]), (mapping, _IDS)):
        _check_dtype(view, allowed)
    fields = {
        "wide_ids": ids.dtype == "int64",
        "wide_weights": weights.dtype == "fp32",
        "bf16_weights": weights.dtype == "bf16",
    }
    strides = {
        f"{name}_stride_{axis}": stride
        for name, view in (("ids", ids), ("weights", weights))
        for axis, stride in zip("mk", view.strides, strict=True)
    }
    if not mapping:
        return {**fields, **strides}
    if len(mapping.shape) != 1 or not mapping.shape[0]:
        raise ArgumentError(
            f"expert_map must have an entry for each of all the experts, but has shape {list(mapping.shape)}"
        )
    return {
        **fields,
        **strides,
        "wide_map": mapping.dtype == "int64",
        "map_stride": mapping.strides[0],
        "global_experts": mapping.shape[0],
    }


def _check_dtype(view: View | None, allowed: tuple[str, ...]) -> None:
    if view and view.dtype not in allowed:
        raise ArgumentTypeError(f"{view.name} is {view.dtype}, but must be {' or '.join(allowed)}; convert it")


def _bias(view: View | None, b: Matrix) -> Matrix | None:
    if not view:
        return None
    if view.shape not in ((b.batch, b.columns), (b.columns,)):
        raise ArgumentError(
            f"{view.name} must have shape {[b.batch, b.columns]} or {[b.columns]}, not {list(view.shape)}"
        )
    _check_dtype(view, TERM_DTYPES["fp32"])
    *_, by_expert, along = matrix_of(view)
    return Matrix(view.dtype, b.batch, 1, b.columns, by_expert, 0, along)


def _scale(view: View | None, scaling: Any, b: Matrix) -> Matrix | None:
    if not view:
        return None
    _check_dtype(view, ("fp32",))
    shape = scale_shapes(checks.choice("scaling", scaling, SCALINGS), (1,), b.columns, b.rows)[1]
    return matrix_of(read_scale(view, scaling, shape[::-1], (b.batch,), -1)).transposed


def _operands(
    views: Mapping[str, View], activation: Any, by_expert: tuple[int, int, int]
) -> tuple[dict[str, str], dict[str, Matrix]]:
    """The kinds of the epilogue's arrays by name, and their matrices by slot."""
    arrays = {slot: name for slot, name in slot_names(activation).items() if slot in views}
    for view in map(views.__getitem__, arrays):
        if len(view.shape) == 2 or not broadcasts(view.shape, by_expert):
            raise ArgumentError(
                f"{view.name} has shape {list(view.shape)}, but in an expert layer it must be [I] = {[by_expert[2]]}, "
                f"or for each expert broadcast to [E, 1, I] = {list(by_expert)}"
            )
    kinds = {name: str(kind_of(views[slot].shape, views[slot].dtype, True)) for slot, name in arrays.items()}
    return kinds, {slot: matrix_of(views[slot]) for slot in arrays}
