"""A call whose checks and planning are done, kept so that the next one like it only launches."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from jitgemm.arrays.library import Library
from jitgemm.arrays.view import FOREIGN, View
from jitgemm.dispatch import first_use, overlap
from jitgemm.dispatch.epilogue_operands import slot_names
from jitgemm.dispatch.launcher import GemmLauncher, launcher_for
from jitgemm.dispatch.product import Product
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver, streams
from jitgemm.kernels.arguments import TERMS, terms_of
from jitgemm.planning.launch import Launch, workspace_of
from jitgemm.spec.formats import DTYPES, epilogue_dtype
from jitgemm.spec.operands import EXTRAS, Images, Matrix, Operands
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem

# The default alpha and beta, recognised by identity so that the usual call checks neither.
ONE = 1.0

_LARGEST = {"fp32": 3.4028234663852886e38, "fp64": math.inf, "int32": 2**31 - 1}


NO_EXTRAS = (0,) * len(EXTRAS)
SCALES = EXTRAS.index("scale_out")
PLAIN_TERMS = TERMS.pack(0, ONE, ONE, *NO_EXTRAS)


class Prepared:
    is_looped = False

    def __init__(
        self,
        product: Product,
        matrices: Operands[Matrix],
        images: Images | None,
        problem: Problem,
        options: Options,
        launches: Sequence[Launch],
        allocates: bool = False,
    ) -> None:
        a, b, out, *extras = self._views = product.in_memory
        overlap.check_distinct_elements(out)
        self.out, self.scales, self._device = product.result, product.views.scale_out, a.device
        if self.scales:
            overlap.check_distinct_elements(self.scales)
        self.activation, self.slots, self._launches = problem.activation, problem.slots, launches
        self._zeroes_unowned = allocates and problem.ragged
        fields = {"zeroes_unowned": self._zeroes_unowned, "group_alignment": product.alignment}

        def load() -> list[GemmLauncher]:
            first_use.load_kernels(problem, options, launches, a.device)
            return [launcher_for(launch, matrices, a.device, images, **fields) for launch in launches]

        self._load: Callable[[], list[GemmLauncher]] = load
        self.launchers: list[GemmLauncher] | None = None
        self.workspace_bytes = workspace_of(launches)
        self._arithmetic = epilogue_dtype(problem.traits.out_dtype)
        self._pack_terms = terms_of(self.slots).pack
        # Where the epilogue's numbers are among the extras, and the magnitude below which they need no further check.
        names = slot_names(problem.activation)
        self.numbers = [(EXTRAS.index(slot), names[slot]) for slot, kind in self.slots.items() if not kind]
        self.plain_limit = 0 if self._arithmetic == "int32" else _LARGEST[self._arithmetic]
        self.is_aligned = not any(view.address_offset for view in (a, b, out))
        self._foreign = bool((a.flags | out.flags) & FOREIGN)
        self.zones = (*overlap.danger_zone(out, a), *overlap.danger_zone(out, b))
        self.extra_zones = [(index, *overlap.danger_zone(out, view)) for index, view in enumerate(extras) if view]
        self._may_be_out = [
            view and overlap.may_be_out(name, view, out) for name, view in zip(EXTRAS, extras, strict=True)
        ]
        self._scale_zones = [
            (index, *overlap.danger_zone(self.scales, view))
            for index, view in enumerate(self._views)
            if self.scales and view and view is not self.scales
        ]

    def run(
        self,
        library: Library,
        a: int,
        b: int,
        out: int,
        extras: Any,
        alpha: Any,
        beta: Any,
        stream: int | None,
        workspace: int = 0,
    ) -> int | None:
        """Takes addresses, with 0 for whatever is absent, and among the `extras` an epilogue's numbers.

        Returns the stream on which `out` is being written.
        """
        if alpha is not ONE:
            alpha = scalar("alpha", alpha, self._arithmetic)
        if beta is not ONE:
            beta = scalar("beta", beta, self._arithmetic)
        for index, name in self.numbers:
            extras[index] = scalar(f"the operand {name}", extras[index], self._arithmetic)
        a_low, a_high, b_low, b_high = self.zones
        if not (a and b and out) or a_low < out - a < a_high or b_low < out - b < b_high:
            self._check_addresses(a, b, out, extras)
        for index, low, high in self.extra_zones:
            address = extras[index]
            if not address or (low < out - address < high and not (address == out and self._may_be_out[index])):
                self._check_addresses(a, b, out, extras)
        for index, low, high in self._scale_zones:
            if low < extras[SCALES] - (a, b, out, *extras)[index] < high:
                self._check_addresses(a, b, out, extras)

        launchers = self.launchers
        if launchers is None:  # only now, so that a call that is refused costs no compile
            launchers = self.launchers = self._load()
            self._load = launchers.copy  # frees a fifth of a remembered call, and still serves a racing thread
        handle = library.current_stream(self._device) if stream is None else stream
        if self.workspace_bytes and not workspace:
            with library.scratch(self.workspace_bytes, self._device, stream) as workspace:
                self._launch(launchers, a, b, out, extras, (workspace, alpha, beta), handle)
        else:
            self._launch(launchers, a, b, out, extras, (workspace, alpha, beta), handle)
        if not launchers:
            if not (self._zeroes_unowned and out):
                return None
            with driver.on_device(self._device):  # there are rows, but no group to own any
                for view, address in ((self.out, out), (self.scales, extras[SCALES])):
                    if view:
                        size = math.prod(view.shape) * DTYPES[view.dtype].bytes
                        driver.call("cuMemsetD8Async", address, 0, size, handle or streams.LEGACY_STREAM)
        return handed_over(self._foreign, self._device, stream, handle)

    def _launch(
        self, launchers: list[GemmLauncher], a: int, b: int, out: int, extras: Any, terms: Any, stream: int
    ) -> None:
        for launcher in launchers:
            launcher.launch(a, b, out, self._pack_terms(*terms, *extras), stream)

    def check_workspace(self, workspace: int, addresses: Sequence[int]) -> None:
        scratch = View("workspace", (self.workspace_bytes,), (1,), "int8")
        for view, address in zip(self._views, addresses, strict=True):
            low, high = overlap.danger_zone(scratch, view) if view else (0, 0)
            if view and low < workspace - address < high:
                overlap.check_disjoint(scratch, workspace, view, address)

    def _check_addresses(self, a: int, b: int, out: int, extras: Sequence[int]) -> None:
        if not self._launches:
            return
        for view, address in zip(self._views, (a, b, out, *extras), strict=True):
            if view and not address and 0 not in view.shape:
                raise ArgumentError(f"{view.name} has a null address; pass an array that has memory of its own")
        overlap.check_out_is_separate(self._views, a, b, out, *extras)


def handed_over(is_foreign: bool, device: int, stream: int | None, handle: int) -> int | None:
    """The stream on which a result is being written, or None if the call had to wait for it."""
    if is_foreign and stream is None and not streams.is_capturing(device, handle):
        # The caller's library does not know this stream, and may read or free the memory as soon as we return.
        streams.synchronize(device, handle)
        return None
    return handle


def scalar(name: str, value: Any, arithmetic: str) -> float:
    """`value` as the double that a kernel takes, checked against the dtype that its epilogue computes in."""
    # A tensor would convert too, but by synchronising, and a graph would freeze its value.
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a real number on the host, not a {type(value).__name__}")
    try:
        number = float(value)
        if arithmetic == "int32":
            if number.is_integer() and abs(number) <= _LARGEST[arithmetic]:
                return number
        elif not _LARGEST[arithmetic] < abs(number) < math.inf:
            return number
    except OverflowError:  # not contextlib.suppress, which would add a twentieth to the call
        pass
    hint = "; to scale by a fraction, ask for a floating-point out_dtype" if arithmetic == "int32" else ""
    raise ArgumentError(f"{name} must fit in {arithmetic}, which this result's epilogue computes in{hint}")
