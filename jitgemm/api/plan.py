"""`plan`: settle a problem's kernel once, then launch it with the least work per call."""

import functools
from collections.abc import Sequence
from typing import Any

from jitgemm.api.calls import GEMM_NAMES, views_of
from jitgemm.api.images import as_gemm, checked_weight_layout, convolution_of
from jitgemm.api.layouts import alignment_as
from jitgemm.api.prepared import ONE, Prepared, Remembered
from jitgemm.api.scales import scale_shapes
from jitgemm.api.shapes import EXTRAS, Product, Views, product_of, readings
from jitgemm.api.shortcut import Shortcut, never, shortcut_for
from jitgemm.planning.resolve import resolve
from jitgemm.runtime import driver
from jitgemm.runtime.arrays.library import LIBRARIES, Library, Loan, library_of, settle
from jitgemm.runtime.arrays.view import Signature, packed_bytes, packed_strides
from jitgemm.runtime.streams import stream_handle
from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec.matrix import Operands
from jitgemm.spec.options import Options, options_for
from jitgemm.spec.problem import FULL_ALIGNMENT, LEAST_INDEXED_BLOCK, Problem
from jitgemm.spec.target import Target, parse_target

# By name, since the modules that define them may not be loaded.
_POINTERS = frozenset({"int", "int64", "uint64", "CUdeviceptr"})


def plan(
    problem: Problem,
    *,
    target: str | None = None,
    sm_count: int | None = None,
    config: Config | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    dynamic: str | None = None,
    expected_m: int | None = None,
    weight_layout: str | None = None,
) -> "Plan":
    """Chooses the kernel for `problem`. It is compiled, or read from the cache, by the plan's first call.

    `target` is a card such as "h100", or "sm_90a:114", and defaults to the current GPU. With one, no GPU is needed.
    The other options are those of `gemm`, `grouped_gemm` and `conv2d`.
    """
    options = options_for(
        problem,
        sm_count=sm_count,
        config=config,
        constant_b=constant_b,
        batch_invariant=batch_invariant,
        dynamic=dynamic,
        expected_m=expected_m,
    )
    chosen = driver.device(driver.current_device()).target if target is None else parse_target(target)
    return Plan(problem, chosen, options, checked_weight_layout(weight_layout))


class Plan:
    """A problem with its kernel chosen. Made by `plan`, and safe to share between threads and streams."""

    def __init__(self, problem: Problem, target: Target, options: Options, weight_layout: str | None = None) -> None:
        self._weight_layout = weight_layout
        self._problem, self._target, self._options = problem, target, options
        self._launches = resolve(problem, target, options)
        self._prepared = Remembered()
        self._repeat: Shortcut = never

    @property
    def problem(self) -> Problem:
        return self._problem

    @property
    def config(self) -> Config:
        """The config with every field filled in. An empty problem launches nothing, and its config is empty."""
        return self._launches[0].config if self._launches else Config()

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a call needs, for partial sums."""
        return max((launch.workspace_bytes for launch in self._launches), default=0)

    def __repr__(self) -> str:
        return f"<Plan for {self._problem} on {self._target} with {self.config}>"

    def __call__(
        self,
        a: Any,
        b: Any,
        out: Any,
        *,
        c: Any = None,
        bias: Any = None,
        scale_a: Any = None,
        scale_b: Any = None,
        groups: Any = None,
        alpha: float = ONE,
        beta: float = ONE,
        stream: Any = None,
        workspace: Any = None,
    ) -> Any:
        """Writes the result to `out` and returns it.

        Each operand is a GPU array, or the address of one that is packed in the problem's layout (`c` in that of
        `out`). `workspace` is an array or address with `workspace_bytes` of scratch memory, which calls that may run
        together must not share. Without one, the call allocates its own.

        `groups` is the offsets or counts that the problem's `grouping` names. Scales that are given by address are
        row-major, with a set for each matrix; a bias given so is shared.
        """
        is_plain = c is None and bias is None and scale_a is None and scale_b is None and groups is None
        extras = None if is_plain else (c, bias, scale_a, scale_b, groups)
        if stream is not None:
            stream = stream_handle(stream)
        if workspace is None and self._repeat(a, b, out, extras, alpha, beta, stream) is not None:
            return out

        library = LIBRARIES.get(type(a)) or library_of(a)
        loans: list[Loan] = []
        prepared, addresses = self._look_up(library, (a, b, out, c, bias, scale_a, scale_b, groups), stream, loans)
        device = prepared.out.device
        scratch = 0 if workspace is None else self._workspace_address(library, workspace, device, stream, loans)
        if scratch:
            prepared.check_workspace(scratch, addresses)
        a_address, b_address, out_address, *others = addresses
        used = prepared.run(library, a_address, b_address, out_address, others, alpha, beta, stream, scratch)
        if loans and used is not None:
            settle(loans, device, used)
        (LIBRARIES.get(type(out)) or library_of(out)).wrote(out, used)
        if scratch:
            library_of(workspace).wrote(workspace, used)
        if library.has_guards and workspace is None:
            self._repeat = shortcut_for(prepared, library, a, b, out, extras)
        return out

    def _look_up(
        self, library: Library, arrays: Sequence[Any], stream: int | None, loans: list[Loan]
    ) -> tuple[Prepared, list[int]]:
        addresses, signatures = [], []
        for name, array in zip(GEMM_NAMES, arrays, strict=True):
            absent = array is None and name in EXTRAS
            address, signature = (0, None) if absent else _describe(library, array, name, stream, loans)
            addresses.append(address)
            signatures.append(signature)
        device = signatures[2][3] if isinstance(signatures[2], tuple) else self._device_of(addresses[2])

        key = (*signatures, device)
        prepared = self._prepared.recent.get(key)
        return prepared or self._prepared.recall(key, functools.partial(self._prepare, signatures, device)), addresses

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

    def _prepare(self, signatures: Sequence[Signature | int | None], device: int) -> Prepared:
        found = driver.device(device)
        if found.target != self._target:
            raise ArgumentError(
                f"this plan is for {self._target}, but GPU {device} ({found.name}) is {found.target}; plan again for it"
            )
        whole = tuple(
            self._packed(name, signature, device) if isinstance(signature, int) else signature
            for name, signature in zip(GEMM_NAMES, signatures, strict=True)
        )
        problem, views = self._problem, views_of(GEMM_NAMES, whole)
        for view, field in ((views.scale_a or views.scale_b, "scaling"), (views.groups, "grouping")):
            if view and not getattr(problem, field):
                raise ArgumentError(f"{view.name} is given, but this plan's problem has no {field}; set it to match")
        if problem.window or (
            len(views.a.shape) == len(views.b.shape) == 4 and not (problem.scaling or problem.grouping)
        ):
            return self._prepare_convolution(views, None if isinstance(signatures[1], int) else self._weight_layout)
        alignment = LEAST_INDEXED_BLOCK if problem.grouping == "indices" else 1
        product = product_of(views, None, False, problem.activation, problem.scaling, problem.grouping, alignment)
        *_, operands = readings(product)  # the last keeps the batch apart from M, as the problem does
        self._check_fits(product, operands)
        return Prepared(product, operands, self._problem, self._options, self._launches)

    def _prepare_convolution(self, views: Views, weight_layout: str | None) -> Prepared:
        """A 1x1 convolution's problem is a plain GEMM, so that too may be given images."""
        problem = self._problem
        steps = (problem.stride or 1, problem.padding or 0, problem.dilation or 1)
        product = convolution_of(views, steps, weight_layout, None, problem.activation)
        flat, operands = as_gemm(product, may_be_plain=not problem.window)
        if problem.window and product.window:
            planned, given = (problem.window, problem.image), (product.window.size, product.a.shape[1:3])
            if given != planned:
                raise ArgumentError(f"this plan is for (window, image) = {planned}, but the arrays make {given}")
            if flat.a.address_offset % (needed := problem.traits.align_a):
                raise ArgumentError(
                    f"this plan needs every pixel of a aligned to {needed} bytes, but {product.a}, "
                    f"{product.a.address_offset} bytes past a multiple of 16; set the Problem's align_a to match"
                )
        elif operands.images:
            raise ArgumentError("this plan is for a plain GEMM; to convolve these arrays, plan a Problem with a window")
        self._check_fits(flat, operands)
        return Prepared(product, operands, problem, self._options, self._launches)

    def _packed(self, name: str, address_offset: int, device: int) -> Signature:
        """The signature that a raw pointer stands for."""
        problem, traits = self._problem, self._problem.traits
        if name == "bias":
            return (problem.n,), None, traits.bias_dtype or traits.dtype, device, address_offset, 0
        if (window := problem.convolution) and problem.image and name in ("a", "b", "out", "c"):
            shape, dtype = {
                "a": ((problem.images, *problem.image, window.channels), traits.dtype),
                "b": ((problem.n, *window.size, window.channels), traits.dtype),
                "out": ((problem.images, *problem.results, problem.out_columns), traits.out_dtype),
                "c": ((problem.images, *problem.results, problem.n), traits.c_dtype or traits.out_dtype),
            }[name]
            if name == "b" and traits.layout_b == "row":  # the filters are innermost
                return shape, (1, *packed_strides((*shape[1:], problem.n))[:3]), dtype, device, address_offset, 0
            return shape, None, dtype, device, address_offset, 0
        if name == "groups":
            return (
                (problem.m if problem.grouping == "indices" else problem.batch,),
                None,
                "int32",
                device,
                address_offset,
                0,
            )
        scale_a, scale_b = scale_shapes(problem.scaling, (problem.m,), problem.n, problem.k)
        rows, columns, layout, dtype = {
            "a": (problem.m, problem.k, traits.layout_a, traits.dtype),
            "b": (problem.k, problem.n, traits.layout_b, traits.b_dtype),
            "out": (problem.m, problem.out_columns, traits.layout_out, traits.out_dtype),
            "c": (problem.m, problem.n, traits.layout_out, traits.c_dtype or traits.out_dtype),
            "scale_a": (scale_a[0], scale_a[1], "row", "fp32"),
            "scale_b": (scale_b[0], scale_b[1], "row", "fp32"),
        }[name]
        strides = (rows * columns, columns, 1) if layout == "row" else (rows * columns, 1, rows)
        if problem.grouping == "k":
            is_single = name in ("a", "b") or (name.startswith("scale") and problem.scaling == "block")
        else:
            is_single = name not in ("b", "scale_b") if traits.stacked else problem.batch == 1 and not problem.grouping
        skip = int(is_single)
        return (problem.batch, rows, columns)[skip:], strides[skip:], dtype, device, address_offset, 0

    def _check_fits(self, product: Product, operands: Operands) -> None:
        problem, traits = self._problem, self._problem.traits
        a, b, out, c, bias, *_ = operands
        batch = product.group_count if product.grouping else out.batch
        planned, given = (problem.batch, problem.m, problem.n, problem.k), (batch, out.rows, b.columns, a.columns)
        if given != planned:
            raise ArgumentError(f"this plan is for (batch, M, N, K) = {planned}, but the arrays make {given}")
        for name, matrix, dtype in (
            ("a", a, traits.dtype),
            ("b", b, traits.b_dtype),
            ("out", out, traits.out_dtype),
            ("c", c, traits.c_dtype),
            ("bias", bias, traits.bias_dtype),
        ):
            if (matrix.dtype if matrix else None) != dtype:
                raise ArgumentTypeError(
                    f"{name} is {matrix.dtype if matrix else 'absent'}, but in this plan's problem it is "
                    f"{dtype or 'absent'}; set the Problem's {'dtype' if name == 'a' else name + '_dtype'} to match"
                )
        for view, matrix, layout, needed in (
            (product.a, a, traits.layout_a, traits.align_a),
            (product.b, b, traits.layout_b, traits.align_b),
            (product.out, out, traits.layout_out, traits.align_out),
        ):
            is_output = view is product.out
            if needed <= DTYPES[matrix.dtype].bytes or (is_output and needed < FULL_ALIGNMENT):
                continue  # moved element by element, through any strides
            if alignment_as(layout, matrix, view, is_output) < needed:
                raise ArgumentError(
                    f"this plan needs {view.name} in layout {layout!r} with every line aligned to {needed} bytes, but "
                    f"{view}, {view.address_offset} bytes past a multiple of 16; set the Problem's layout_{view.name} "
                    f"and align_{view.name} to match"
                )


def _raw(pointer: Any, name: str, stream: int | None, loans: list[Loan]) -> tuple[int, Signature | int]:
    """A raw pointer's signature is just its alignment."""
    address = int(pointer)
    if address >> 64:
        checks.integer(name, address, 0, 2**64 - 1)
    return address, address & 15


def _describe(
    library: Library, operand: Any, name: str, stream: int | None, loans: list[Loan]
) -> tuple[int, Signature | int]:
    return (_raw if type(operand).__name__ in _POINTERS else library.describe)(operand, name, stream, loans)
