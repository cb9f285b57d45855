"""`quantize` as a call of its own: the launches that `quantize_a` makes, into arrays that the caller gets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jitgemm import process
from jitgemm.arrays.host import upload
from jitgemm.arrays.library import Loan, library_of
from jitgemm.arrays.view import Signature, View
from jitgemm.dispatch.calls import codes_and_scales, completed
from jitgemm.dispatch.forms import LINEAR, views_of
from jitgemm.dispatch.host_arrays import filled, host_signature, results_on_host
from jitgemm.dispatch.layouts import best_reading
from jitgemm.dispatch.prepared import NO_EXTRAS, ONE, SCALES, Prepared
from jitgemm.dispatch.product import Product, check_one_device, matrix_of, quantised_results
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver
from jitgemm.kernels.quantiser import quantisers
from jitgemm.planning.copies import quantising
from jitgemm.planning.launch import check_tiles
from jitgemm.spec.checks import integer
from jitgemm.spec.formats import SCALE_BLOCK
from jitgemm.spec.operands import Operands
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.quantising import INPUTS, scales_shape
from jitgemm.spec.traits import MAX_EXTENT


class Recipe(NamedTuple):
    scaling: str
    dtype: str = "e4m3"
    weight: bool = False
    power_of_two: bool = False
    like_helpers: bool = False
    sm_count: int | None = None


def quantized(x: Any, recipe: Recipe, out: Any = None, stream: int | None = None) -> tuple[Any, Any]:
    library = library_of(x)
    arrays = {"a": x} if out is None else dict(zip(("a", "out", "scale_out"), (x, *codes_and_scales(out)), strict=True))
    if library.on_host:
        product = _product({name: host_signature(_name_of(name), each) for name, each in arrays.items()}, recipe)
        results = results_on_host(product, arrays)
        return filled(results, quantized(upload(x, driver.current_device()), recipe, None, stream))  # type: ignore[no-any-return]
    loans: list[Loan] = []
    addresses, signatures, extras = {"out": 0, "scale_out": 0}, {}, list(NO_EXTRAS)
    for name, array in arrays.items():
        addresses[name], signatures[name] = library.describe(array, _name_of(name), stream, loans)
    prepared = process.current.calls.get((recipe, *signatures.values()), _prepare, signatures, recipe)
    extras[SCALES] = addresses["scale_out"]
    arguments = (addresses["a"], addresses["a"], addresses["out"], extras, ONE, ONE, stream)
    return completed(prepared, library, out, arguments, loans)  # type: ignore[no-any-return]


def _name_of(operand: str) -> str:
    return LINEAR.name_of(operand, {})


def _product(signatures: Mapping[str, Signature], recipe: Recipe) -> Product:
    views = views_of(signatures, _name_of)
    x = views["a"]
    if x.dtype not in INPUTS:
        raise ArgumentTypeError(f"x is {x.dtype}, but quantize takes {', '.join(INPUTS)}; convert it")
    if not x.shape or (recipe.weight and len(x.shape) not in (2, 3)):
        form = "a weight must be [N, K] or [E, N, K]" if recipe.weight else "x must be [..., K]"
        raise ArgumentError(f"{form}, but has shape {list(x.shape)}")
    check_one_device(views)
    views |= quantised_results(views, x.shape, recipe.dtype, scales_shape(x.shape, recipe.scaling, recipe.weight))
    views["b"] = View("x", (0, 0), (0, 0), x.dtype, x.device)  # there is none
    return Product(Operands(**views), False, {"scaling": None})


def _prepare(signatures: Mapping[str, Signature], recipe: Recipe) -> Prepared:
    product = _product(signatures, recipe)
    x, (scaling, codes, *_) = product.views.a, recipe
    matrices = (
        Operands._make(view and matrix_of(view) for view in product.views) if recipe.weight else best_reading(product)
    )
    for name, size in zip(("x's batch", "x's rows", "x's K"), matrices.a[1:4], strict=True):
        integer(name, size, 0, MAX_EXTENT)
    target = driver.device(x.device).target
    sm_cap = recipe.sm_count if recipe.sm_count and recipe.sm_count < target.sm_count else None
    fields = {"power_of_two": recipe.power_of_two, "like_helpers": recipe.like_helpers or recipe.weight}
    rows = matrices.a._replace(batch=max(matrices.a.batch, scaling == "tensor" and not recipe.weight))
    kernels = quantisers(x.dtype, codes, scaling, None, target)
    launches = quantising(kernels, rows, scaling, target, sm_cap, square_blocks=recipe.weight, **fields)
    check_tiles(launches, *x.shape)
    if not matrices.a.batch:  # the one scale of an empty array is still written
        matrices = matrices._replace(out=matrices.out._replace(rows=0))
    # For recordings and misses. The kernels serve every size.
    stand_in = Problem(1, 0, SCALE_BLOCK, x.dtype, b_dtype=codes, scaling=scaling, quantize_a=True)
    return Prepared(product, matrices, None, stand_in, Options(), launches)
