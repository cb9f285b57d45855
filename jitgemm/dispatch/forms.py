"""The forms of a call: what each names its operands, which keywords it takes, and how it reads its arrays."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jitgemm.arrays.view import Signature, View, view_of
from jitgemm.dispatch.epilogue_operands import name_of
from jitgemm.dispatch.images import as_gemm, convolution_of, with_window
from jitgemm.dispatch.layouts import best_reading, problem_from
from jitgemm.dispatch.loops import Looped, looped
from jitgemm.dispatch.prepared import Prepared
from jitgemm.dispatch.product import Product, product_of
from jitgemm.errors import ArgumentTypeError
from jitgemm.gpu import driver
from jitgemm.planning.resolve import resolve
from jitgemm.spec import checks
from jitgemm.spec.operands import NAMED_EXTRAS, SLOTS
from jitgemm.spec.options import CALL_FIELDS, OPTIONS, Options, options_from
from jitgemm.spec.window import STEPS

# These keywords may change from one call to the next without changing the launch.
PER_CALL = frozenset((*NAMED_EXTRAS, "operands", "alpha", "beta", "stream"))

# A packed weight goes on as its storage, with its `Packing` among the keywords under this name.
PACKING = "packing of b"

_COMMON = frozenset((*PER_CALL, *CALL_FIELDS, *OPTIONS)) - {"groups", "expected_m"}


@dataclass(frozen=True, eq=False)
class Form:
    function: str
    keywords: frozenset[str]
    is_linear: bool = False  # whether the operands are x and weight, which is [N, K]

    def name_of(self, operand: str, keywords: Mapping[str, Any]) -> str:
        if operand == "groups":
            return "offsets" if keywords.get("grouping") == "k" else str(keywords.get("grouping", operand))
        if operand in SLOTS:
            return name_of(operand, keywords["activation"])
        if operand == "scale_out":
            return "out's scales"
        return {"a": "x", "b": "weight"}.get(operand, operand) if self.is_linear else operand

    def read(self, signatures: Mapping[str, Signature], keywords: Mapping[str, Any]) -> tuple[Product, Options]:
        """Checks all that can be checked without a GPU."""
        packing = keywords.get(PACKING)
        if packing and self is CONV2D:
            raise ArgumentTypeError("conv2d takes plain filters, not a PackedWeight")
        named = (name for name in keywords if name != PACKING)
        checks.keywords(self.function, (*(name for name in signatures if name in NAMED_EXTRAS), *named), self.keywords)
        options = options_from(keywords, keywords.get("grouping"))
        fields = {name: value for name, value in keywords.items() if name in CALL_FIELDS or name == "grouping"}
        views = views_of(signatures, functools.partial(self.name_of, keywords=keywords))
        if self is CONV2D:
            return convolution_of(views, keywords, fields), options
        return product_of(views, self.is_linear, fields, keywords.get("alignment", 1), packing), options

    def prepare(self, signatures: Mapping[str, Signature], keywords: Mapping[str, Any]) -> Prepared:
        product, options = self.read(signatures, keywords)
        part, loops = looped(product) if self is GEMM else (product, ())
        flat, matrices, images = as_gemm(product) if product.window else (part, best_reading(part), None)
        problem = with_window(problem_from(flat, matrices), images) if images else problem_from(flat, matrices)
        device, shares_b = product.views.a.device, not matrices.b.batch_stride
        launches = () if problem.is_empty else resolve(problem, driver.device(device).target, options, shares_b)
        if loops:
            return Looped(loops, product, matrices, images, problem, options, launches)
        return Prepared(product, matrices, images, problem, options, launches, allocates="out" not in signatures)


GEMM = Form("gemm", _COMMON)
LINEAR = Form("linear", _COMMON, is_linear=True)
GROUPED = Form("grouped_gemm", _COMMON | {"groups", "grouping", "alignment", "expected_m"})
_OF_SCALES = {"scale_a", "scale_b", "scaling", "fast_accumulation", "quantize_a", "quantize_out"}
CONV2D = Form("conv2d", _COMMON - _OF_SCALES | {*STEPS, "weight_layout"}, True)


def views_of(signatures: Mapping[str, Signature], name_of: Callable[[str], str] = str) -> dict[str, View]:
    if (groups := signatures.get("groups")) and not str(groups[2]).endswith("int32"):
        raise ArgumentTypeError(f"{name_of('groups')} is {groups[2]}, but must be int32; convert it")
    return {operand: view_of(name_of(operand), signature) for operand, signature in signatures.items()}
