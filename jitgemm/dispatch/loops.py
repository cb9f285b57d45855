"""A `gemm` whose batch dimensions do not reduce to one stride, such as [5, 1, M, K] by [3, K, N].

It is launched once for each index of the fewest of them that leave a plain batch. So nothing is copied, and `sm_count`
holds.
"""

import itertools
from math import gcd
from typing import Any, NamedTuple

from jitgemm.arrays.view import View
from jitgemm.dispatch.launcher import GemmLauncher
from jitgemm.dispatch.prepared import Prepared
from jitgemm.dispatch.product import Product, broadcast_strides, readings
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import FULL_ALIGNMENT, Operands


class Loop(NamedTuple):
    extent: int
    steps: tuple[int, ...]  # in bytes, for each operand


def looped(product: Product) -> tuple[Product, tuple[Loop, ...]]:
    """The product of one launch, and the loops around it."""
    shape, loops = product.views.out.shape, list[Loop]()
    for axis in sorted(range(-len(shape), -2), key=shape.__getitem__):
        if any(readings(product)):
            break
        steps = [_step(view, axis) for view in product.views]
        if product.storage and steps[1]:  # a packed weight's view counts values, and not its bytes
            continue
        loops.append(Loop(shape[axis], tuple(steps)))
        views = (view and _first(view, axis, step) for view, step in zip(product.views, steps, strict=True))
        product = product._replace(views=Operands._make(views))
    return product, tuple(loops)


def _step(view: View | None, axis: int) -> int:
    return broadcast_strides(view, -axis)[axis] * DTYPES[view.dtype].bytes if view else 0


def _first(view: View, axis: int, step: int) -> View:
    """The view at index 0 of that axis, with an address that is no more aligned than any other index has."""
    if len(view.shape) < -axis:
        return view
    shape = (*view.shape[:axis], min(1, view.shape[axis]), *view.shape[axis + 1 :])
    return view._replace(shape=shape, address_offset=gcd(view.address_offset, step, FULL_ALIGNMENT) % FULL_ALIGNMENT)


class Looped(Prepared):
    is_looped = True

    def __init__(self, loops: tuple[Loop, ...], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._loops = loops

    def _launch(
        self, launchers: list[GemmLauncher], a: int, b: int, out: int, extras: Any, terms: Any, stream: int
    ) -> None:
        for index in itertools.product(*(range(loop.extent) for loop in self._loops)):
            at = [a, b, out, *extras]
            for place, loop in zip(index, self._loops, strict=True):
                at = [address + place * step for address, step in zip(at, loop.steps, strict=True)]
            super()._launch(launchers, at[0], at[1], at[2], at[3:], terms, stream)
