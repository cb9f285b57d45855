"""`plan`: settle a problem's kernel once, then launch it with the least work per call."""

import functools
from typing import Any

from jitgemm.api.calls import GEMM_NAMES, views_of
from jitgemm.api.layouts import alignment_as
from jitgemm.api.prepared import ONE, Prepared, Remembered
from jitgemm.api.shapes import Product, product_of, readings
from jitgemm.api.shortcut import memorise, recognise
from jitgemm.planning.resolve import resolve
from jitgemm.runtime import driver
from jitgemm.runtime.arrays import LIBRARIES, library_of
from jitgemm.runtime.arrays.library import Library
from jitgemm.runtime.arrays.view import Signature, packed_bytes
from jitgemm.runtime.streams import stream_handle
from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.dtypes import DTYPES
from jitgemm.spec.errors import ArgumentError, ArgumentTypeError
from jitgemm.spec.matrix import Operands
from jitgemm.spec.options import Options
from jitgemm.spec.problem import FULL_ALIGNMENT, Problem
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
    dynamic: str = "m",
) -> "Plan":
    """Chooses the kernel for `problem`. It is compiled, or read from the cache, by the plan's first call.

    `target` is a card such as "h100", or "sm_90a:114", and defaults to the current GPU. With one, no GPU is needed.
    The other options are those of `gemm`.
    """
    if not isinstance(problem, Problem):
        raise ArgumentTypeError(f"problem must be a jitgemm.Problem, not {problem!r}")
    options = Options(
        sm_count=sm_count, config=config, constant_b=constant_b, batch_invariant=batch_invariant, dynamic=dynamic
    )
    return Plan(
        problem, driver.device(driver.current_device()).target if target is None else parse_target(target), options
    )


class Plan:
    """A problem with its kernel chosen. Made by `plan`, and safe to share between threads and streams."""

    def __init__(self, problem: Problem, target: Target, options: Options) -> None:
        self._problem, self._target, self._options = problem, target, options
        self._launches = resolve(problem, target, options)
        self._prepared = Remembered()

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
        alpha: float = ONE,
        beta: float = ONE,
        stream: Any = None,
        workspace: Any = None,
    ) -> Any:
        """Writes the result to `out` and returns it.

        Each operand is a GPU array, or the address of one that is packed in the problem's layout (`c` in that of
        `out`). `workspace` is an array or address with `workspace_bytes` of scratch memory, which calls that may run
        together must not share. Without one, the call allocates its own.
        """
        library = LIBRARIES.get(type(a)) or library_of(a)
        if stream is not None:
            stream = stream_handle(stream)
        found = recognise(self._prepared, None, a, b, out, c, bias) if library.has_guards else None
        prepared, a_address, b_address, out_address, c_address, bias_address = found or self._look_up(
            library, a, b, out, c, bias, stream
        )
        scratch = 0 if workspace is None else self._workspace_address(library, workspace, prepared.out.device, stream)
        if scratch:
            prepared.check_workspace(scratch, (a_address, b_address, out_address, c_address, bias_address))
        used = prepared.run(
            library, a_address, b_address, out_address, c_address, bias_address, alpha, beta, stream, scratch
        )
        library.wrote(out, used)
        return out

    def _look_up(
        self, library: Library, a: Any, b: Any, out: Any, c: Any, bias: Any, stream: int | None
    ) -> tuple[Prepared, int, int, int, int, int]:
        describe = library.describe
        a_address, a_signature = (_raw if type(a).__name__ in _POINTERS else describe)(a, "a", stream)
        b_address, b_signature = (_raw if type(b).__name__ in _POINTERS else describe)(b, "b", stream)
        out_address, out_signature = (_raw if type(out).__name__ in _POINTERS else describe)(out, "out", stream)
        c_address, c_signature = (0, None) if c is None else _describe(library, c, "c", stream)
        bias_address, bias_signature = (0, None) if bias is None else _describe(library, bias, "bias", stream)
        device = self._device_of(out_address) if isinstance(out_signature, int) else out_signature[3]

        key = (a_signature, b_signature, out_signature, c_signature, bias_signature, device)
        prepared = self._prepared.recent.get(key)
        if prepared is None:
            prepared = self._prepared.recall(key, functools.partial(self._prepare, key[:5], device))
        if library.has_guards:
            memorise(self._prepared, None, library, prepared, a, b, out, c, bias)
        return prepared, a_address, b_address, out_address, c_address, bias_address

    def _workspace_address(self, library: Library, workspace: Any, device: int, stream: int | None) -> int:
        needed = self.workspace_bytes
        if not needed:
            return 0
        address, signature = _describe(library, workspace, "workspace", stream)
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

    def _prepare(self, signatures: tuple[Signature | int | None, ...], device: int) -> Prepared:
        found = driver.device(device)
        if found.target != self._target:
            raise ArgumentError(
                f"this plan is for {self._target}, but GPU {device} ({found.name}) is {found.target}; plan again for it"
            )
        whole = tuple(
            self._packed(name, signature, device) if isinstance(signature, int) else signature
            for name, signature in zip(GEMM_NAMES, signatures, strict=True)
        )
        product = product_of(views_of(GEMM_NAMES, whole), None, linear=False)
        *_, operands = readings(product)  # the last keeps the batch apart from M, as the problem does
        self._check_fits(product, operands)
        return Prepared(product, operands, self._problem, self._options, self._launches)

    def _packed(self, name: str, address_offset: int, device: int) -> Signature:
        """The signature that a raw pointer stands for."""
        problem, traits = self._problem, self._problem.traits
        if name == "bias":
            return (problem.n,), None, traits.bias_dtype or traits.dtype, device, address_offset, 0
        rows, columns, layout, dtype = {
            "a": (problem.m, problem.k, traits.layout_a, traits.dtype),
            "b": (problem.k, problem.n, traits.layout_b, traits.dtype),
            "out": (problem.m, problem.n, traits.layout_out, traits.out_dtype),
            "c": (problem.m, problem.n, traits.layout_out, traits.c_dtype or traits.out_dtype),
        }[name]
        strides = (rows * columns, columns, 1) if layout == "row" else (rows * columns, 1, rows)
        skip = 1 if problem.batch == 1 else 0
        return (problem.batch, rows, columns)[skip:], strides[skip:], dtype, device, address_offset, 0

    def _check_fits(self, product: Product, operands: Operands) -> None:
        problem, traits = self._problem, self._problem.traits
        a, b, out, c, bias = operands
        planned, given = (problem.batch, problem.m, problem.n, problem.k), (out.batch, out.rows, out.columns, a.columns)
        if given != planned:
            raise ArgumentError(f"this plan is for (batch, M, N, K) = {planned}, but the arrays make {given}")
        for name, matrix, dtype in (
            ("a", a, traits.dtype),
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


def _raw(pointer: Any, name: str, stream: int | None) -> tuple[int, Signature | int]:
    """A raw pointer's signature is just its alignment."""
    address = int(pointer)
    if address >> 64:
        checks.integer(name, address, 0, 2**64 - 1)
    return address, address & 15


def _describe(library: Library, operand: Any, name: str, stream: int | None) -> tuple[int, Signature | int]:
    return (_raw if type(operand).__name__ in _POINTERS else library.describe)(operand, name, stream)
