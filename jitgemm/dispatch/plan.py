"""`Plan`: a problem whose kernel is settled, launched with the least work per call."""

import functools
from collections.abc import Mapping
from typing import Any

from jitgemm.arrays.library import LIBRARIES, Library, Loan, library_of, settle
from jitgemm.arrays.view import Signature, View, packed_bytes, packed_strides
from jitgemm.dispatch.calls import codes_and_scales, split
from jitgemm.dispatch.epilogue_operands import is_number
from jitgemm.dispatch.forms import GEMM, PACKING, PER_CALL, views_of
from jitgemm.dispatch.images import as_gemm, convolution_of
from jitgemm.dispatch.layouts import alignment_as
from jitgemm.dispatch.prepared import Prepared
from jitgemm.dispatch.product import Product, product_of, readings
from jitgemm.dispatch.shortcut import Shortcut, never, shortcut_for
from jitgemm.errors import ArgumentError, ArgumentTypeError
from jitgemm.gpu import driver
from jitgemm.planning.launch import multiplying, workspace_of
from jitgemm.planning.resolve import resolve
from jitgemm.process import RecentCalls
from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.formats import DTYPES, Shape
from jitgemm.spec.operand_kinds import Kind
from jitgemm.spec.operands import FULL_ALIGNMENT, OPERANDS, Images, Matrix, Operands
from jitgemm.spec.options import Options
from jitgemm.spec.packing import Packed, Packing
from jitgemm.spec.problem import Problem
from jitgemm.spec.target import Target
from jitgemm.spec.window import STEPS, Window

# By name, since the modules that define them may not be loaded.
_POINTERS = frozenset({"int", "int64", "uint64", "CUdeviceptr"})


class Plan:
    """A problem with its kernel chosen. Made by `plan`, and safe to share between threads and streams."""

    def __init__(self, problem: Problem, target: Target, options: Options, weight_layout: str | None = None) -> None:
        self._weight_layout = weight_layout
        self._problem, self._target, self._options = problem, target, options
        self._launches = resolve(problem, target, options)
        self._numbers = {slot for slot, kind in problem.slots.items() if not kind}
        self._name_of = functools.partial(GEMM.name_of, keywords={"activation": problem.activation})
        self._prepared = RecentCalls()
        self._shortcuts: dict[tuple[str, ...], Shortcut] = {}  # by the names of a call's keywords
        self._repeat: Shortcut = never  # for a call with none

    @property
    def problem(self) -> Problem:
        return self._problem

    @property
    def config(self) -> Config:
        """The config with every field filled in. An empty problem launches nothing, and its config is empty."""
        return multiplying(self._launches).config if self._launches else Config()

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a call needs, for partial sums and for copies of its operands."""
        return workspace_of(self._launches)

    def __repr__(self) -> str:
        return f"<Plan for {self._problem} on {self._target} with {self.config}>"

    def __call__(self, a: Any, b: Any, out: Any, **keywords: Any) -> Any:
        """Writes the result to `out` and returns it.

        The keywords are `c`, `bias`, `scale_a`, `scale_b`, `groups`, `operands`, `alpha`, `beta`, `stream` and
        `workspace`. With `quantize_out`, `out` is a pair of the values and their scales.
        Each operand is a GPU array, or the address of one that is contiguous in the problem's layout (`c` and an
        epilogue's arrays in that of `out`). With a `b_format`, `b` is a `PackedWeight`.
        `workspace` is an array or address with `workspace_bytes` of scratch memory, which calls that may run
        together must not share. Without one, the call allocates its own.

        `groups` is the offsets or counts that the problem's `grouping` names. Scales that are given by address are
        row-major, with a set for each matrix; a bias given so is shared.
        """
        if type(b) is not type(a) and isinstance(b, Packed):
            b, keywords[PACKING] = b.storage, b.packing
        repeat = self._shortcuts.get(tuple(keywords), never) if keywords else self._repeat
        if repeat(a, b, out, keywords) is not None:
            return out
        others, extras, alpha, beta, stream = split(keywords, self._problem.activation)
        given_out = out
        if self._problem.quantize_out:
            out, extras["scale_out"] = codes_and_scales(out)
        workspace, packing = others.pop("workspace", None), others.pop(PACKING, None)
        checks.keywords("Plan", others, (*PER_CALL, "workspace"))
        library = LIBRARIES.get(type(a)) or library_of(a)
        for slot in self._numbers:
            if not is_number(extras[slot]):
                raise ArgumentTypeError(
                    f"{self._name_of(slot)} is a number in this plan; for an array, set the Problem's operands"
                )
        loans: list[Loan] = []
        addresses, signatures = dict.fromkeys(OPERANDS, 0), {}
        for name, array in (("a", a), ("b", b), ("out", out), *extras.items()):
            if name in self._numbers:
                addresses[name] = array
            else:
                addresses[name], signatures[name] = _describe(library, array, self._name_of(name), stream, loans)
        device = signatures["out"][3] if isinstance(signatures["out"], tuple) else self._device_of(addresses["out"])
        prepared = self._prepared.get(
            (device, packing, *signatures.items()), self._prepare, signatures, device, packing
        )
        scratch = 0 if workspace is None else self._workspace_address(library, workspace, device, stream, loans)
        if scratch:
            prepared.check_workspace(scratch, list(addresses.values()))
        a_address, b_address, out_address, *rest = addresses.values()
        used = prepared.run(library, a_address, b_address, out_address, rest, alpha, beta, stream, scratch)
        if loans and used is not None:
            settle(loans, device, used)
        for written in (out, *[workspace] * bool(scratch), *([extras["scale_out"]] if prepared.scales else ())):
            (LIBRARIES.get(type(written)) or library_of(written)).wrote(written, used)
        if library.has_guards and workspace is None:
            self._shortcuts[tuple(keywords)] = shortcut_for(prepared, library, a, b, out, keywords)
            self._repeat = self._shortcuts.get((), never)
        return given_out

    def _workspace_address(
        self, library: Library, workspace: Any, device: int, stream: int | None, loans: list[Loan]
    ) -> int:
        needed = self.workspace_bytes
        if not needed:
            return 0
        address, signature = _describe(library, workspace, "workspace", stream, loans)
        if address % FULL_ALIGNMENT or driver.device_of(address) != device:
            raise ArgumentError(f"workspace must be memory on GPU {device} that is aligned to {FULL_ALIGNMENT} bytes")
        if not isinstance(signature, int) and (size := packed_bytes("workspace", signature)) < needed:
            raise ArgumentError(f"workspace holds {size:,} bytes, but this plan's workspace_bytes is {needed:,}")
        return address

    def _device_of(self, out: int) -> int:
        # Not the thread's current device: a new thread has none, and another library may have changed it.
        device = driver.device_of(out) if self._launches else driver.current_device()
        if device is None:
            raise ArgumentError(f"out, at {out:#x}, is not GPU memory")
        return device

    def _prepare(self, signatures: Mapping[str, Signature | int], device: int, packing: Packing | None) -> Prepared:
        problem, found = self._problem, driver.device(device)
        if found.target != self._target:
            raise ArgumentError(
                f"this plan is for {self._target}, but GPU {device} ({found.name}) is {found.target}; plan again for it"
            )
        if (given := packing and packing.fields) != (planned := problem.packing and problem.packing.fields):
            kinds = [f"a PackedWeight with {each}" if each else "plain" for each in (planned, given)]
            raise ArgumentTypeError("this plan's b is {}, but the call's is {}; plan a Problem to match".format(*kinds))
        for name in signatures:
            if (field := OPERANDS[name].needs) and not getattr(problem, field):
                error = ArgumentTypeError if field == OPERANDS[name].dtype else ArgumentError
                raise error(f"{name} is given, but this plan's problem has no {field}; set it to match")
        views = views_of(
            {
                name: (*_packed(problem, name), device, each, 0) if isinstance(each, int) else each
                for name, each in signatures.items()
            },
            self._name_of,
        )
        fields = {name: getattr(problem, name) for name in ("activation", "scaling", "grouping", "quantize_a")}
        if problem.quantize_out:
            fields |= {"quantize_out": True, "out_dtype": problem.out_dtype}
        # A 1x1 convolution's problem is a plain GEMM, so that too may be given images.
        has_images = len(views["a"].shape) == len(views["b"].shape) == 4 and not (problem.scaling or problem.grouping)
        if problem.window or has_images:
            steps = {name: getattr(problem, name) or Window._field_defaults[name] for name in STEPS}
            layout = None if isinstance(signatures["b"], int) else self._weight_layout
            product = convolution_of(views, steps | {"weight_layout": layout}, fields)
            flat, matrices, images = as_gemm(product, may_be_plain=not problem.window)
            _check_images(problem, product.views.a, flat.views.a, images)
        else:
            flat = product = product_of(views, False, fields, problem.rows.alignments[0], packing)
            (*_, matrices), images = readings(product), None  # the last keeps the batch apart from M
        _check_fits(problem, flat, matrices)
        return Prepared(product, matrices, images, problem, self._options, self._launches)


def _describe(library: Library, operand: Any, name: str, stream: int | None, loans: list[Loan]) -> tuple[int, Any]:
    """A raw pointer's signature is just its alignment."""
    if type(operand).__name__ not in _POINTERS:
        return library.describe(operand, name, stream, loans)
    if (address := int(operand)) >> 64:
        checks.integer(name, address, 0, 2**64 - 1)
    return address, address & 15


def _packed(problem: Problem, name: str) -> tuple[Shape, Shape, str | None]:
    """The shape, the strides and the dtype that a raw pointer stands for."""
    shape, dtype = problem.array_shape(name), problem.traits.dtype_of(name)
    is_like_out = name == "c" or name in problem.slots
    is_column_major = getattr(problem, f"layout_{'out' if is_like_out else name}", "row") == "col"
    if problem.window and name == "b":
        rsck = (1, *packed_strides((*shape[1:], problem.n))[:3])
        return shape, packed_strides(shape) if is_column_major else rsck, dtype
    if problem.batch == 1 and not (problem.grouping or problem.window):
        shape = shape[-2:]
    strides = packed_strides(shape)
    return shape, (*strides[:-2], 1, shape[-2]) if is_column_major else strides, dtype


def _check_images(problem: Problem, x: View, windows: View, images: Images | None) -> None:
    if not images:
        return
    if not problem.window:
        raise ArgumentError("this plan is for a plain GEMM; to convolve these arrays, plan a Problem with a window")
    if (given := (images.window.size, x.shape[1:3])) != (planned := (problem.window, problem.image)):
        raise ArgumentError(f"this plan is for (window, image) = {planned}, but the arrays make {given}")
    if windows.address_offset % (needed := problem.traits.align_a):
        raise ArgumentError(
            f"this plan needs every pixel of a aligned to {needed} bytes, but {x}, {x.address_offset} bytes past a "
            "multiple of 16; set the Problem's align_a to match"
        )


def _check_kind(kind: Kind, view: Any, matrix: Any) -> None:
    """A kernel for more axes than an array varies along serves it too."""
    axes = "m" * bool(matrix.row_stride) + "n" * bool(matrix.column_stride)
    if view.dtype != kind.dtype or not set(axes) <= set(kind.axes):
        raise ArgumentTypeError(
            f"{view.name} is {view.dtype} of shape {list(view.shape)}, but in this plan's problem it is {kind}; set "
            "the Problem's operands to match"
        )


def _check_fits(problem: Problem, product: Product, matrices: Operands[Matrix]) -> None:
    traits, batch = problem.traits, product.group_count if problem.grouping else matrices.out.batch
    given = (batch, matrices.out.rows, matrices.b.columns, matrices.a.columns)
    if given != (planned := (problem.batch, problem.m, problem.n, problem.k)):
        raise ArgumentError(f"this plan is for (batch, M, N, K) = {planned}, but the arrays make {given}")
    for name, view, matrix in zip(OPERANDS, product.views, matrices, strict=True):
        if kind := problem.slots.get(name):
            _check_kind(kind, view, matrix)
            continue
        if (view and view.dtype) != (dtype := traits.dtype_of(name)):
            raise ArgumentTypeError(
                f"{name} is {view.dtype if view else 'absent'}, but in this plan's problem it is {dtype}; set the "
                f"Problem's {OPERANDS[name].dtype} to match"
            )
        layout, needed = getattr(traits, f"layout_{name}", ""), getattr(traits, f"align_{name}", 0)
        if name == "b" and problem.b_format:
            continue
        if (name == "a" and problem.multiplied is not problem) or (name == "out" and problem.quantize_out):
            continue  # which is copied through any strides
        if not (view and matrix) or needed <= DTYPES[view.dtype].bytes or (name == "out" and needed < FULL_ALIGNMENT):
            continue  # moved element by element, through any strides
        if alignment_as(layout, matrix, view, name == "out") < needed:
            raise ArgumentError(
                f"this plan needs {name} in layout {layout!r} with every line aligned to {needed} bytes, but {view}, "
                f"{view.address_offset} bytes past a multiple of 16; set the Problem's layout_{name} and align_{name} "
                "to match"
            )
