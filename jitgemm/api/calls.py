"""`gemm` and `linear`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitgemm.api.images import ScatteredFilters, convolution_of, problem_of_convolution
from jitgemm.api.layouts import ScatteredRows, problem_of
from jitgemm.api.prepared import NO_EXTRAS, ONE, Prepared, Remembered
from jitgemm.api.shapes import EXTRAS, Product, Views, product_of
from jitgemm.api.shortcut import shortcut_for
from jitgemm.planning.resolve import resolve
from jitgemm.runtime import driver, modules
from jitgemm.runtime.arrays.library import LIBRARIES, Library, Loan, library_of, settle
from jitgemm.runtime.arrays.view import Signature, view_of
from jitgemm.runtime.streams import stream_handle
from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.errors import ArgumentTypeError
from jitgemm.spec.options import Options

GEMM_NAMES = ("a", "b", "out", *EXTRAS)
LINEAR_NAMES = ("x", "weight", "out", *EXTRAS)


class Settings(NamedTuple):
    """The arguments, other than arrays, that choose a launch.

    The warm path passes them as a plain tuple, which stops short of the defaults if it can, to be quicker to hash.
    """

    linear: bool
    activation: str | None
    out_dtype: Any
    sm_count: int | None
    config: Config | None
    constant_b: bool
    batch_invariant: bool
    dynamic: str
    tf32: bool
    scaling: str | None = None
    fast_accumulation: bool = False
    grouping: str | None = None
    alignment: int = 1
    expected_m: int | None = None
    steps: tuple[Any, Any, Any] | None = None  # a convolution's stride, padding and dilation
    weight_layout: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        if self.grouping:
            return (*GEMM_NAMES[:-1], "offsets" if self.grouping == "k" else self.grouping)
        return LINEAR_NAMES if self.linear else GEMM_NAMES

    def product(self, signatures: tuple[Signature | None, ...]) -> Product:
        views = views_of(self.names, signatures)
        if self.steps:
            return convolution_of(views, self.steps, self.weight_layout, self.out_dtype, self.activation)
        return product_of(
            views, self.out_dtype, self.linear, self.activation, self.scaling, self.grouping, self.alignment
        )

    def options(self) -> Options:
        return Options(
            sm_count=self.sm_count,
            config=self.config,
            constant_b=self.constant_b,
            batch_invariant=self.batch_invariant,
            dynamic=self.dynamic,
            expected_m=self.expected_m,
        )


NO_SIGNATURES: tuple[Any, ...] = (None,) * len(EXTRAS)

prepared_calls = Remembered()


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    out: Any = None,
    alpha: float = ONE,
    beta: float = ONE,
    bias: Any = None,
    activation: str | None = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    scaling: str | None = None,
    fast_accumulation: bool = False,
    tf32: bool = False,
    sm_count: int | None = None,
    stream: Any = None,
    config: Config | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    dynamic: str = "m",
) -> Any:
    """Returns `activation(alpha * a @ b + beta * c + bias)`, in the same kind of array as `a`.

    `a` is [M, K] or [batch, M, K], and `b` is [K, N] or [batch, K, N]. Layouts are read from the strides.

    Args:
        c: Broadcasts to the result. It is not read when `beta` is 0, and may be the same view as `out`.
        out: Where to write the result.
        bias: [N].
        activation: "relu", "gelu", "gelu_tanh" or "silu"; or "swiglu", which gives the N / 2 columns
            `silu(y[..., :N // 2]) * y[..., N // 2:]` of what would have been the result `y`.
        out_dtype: Defaults to the dtype of `out`, or else of `a`; int8 inputs give int32, and FP8 inputs bf16.
        scale_a, scale_b: fp32 arrays that the elements of `a` and `b` are multiplied by. They may differ by batch.
        scaling: "tensor" for one value each, "row" for [M, 1] and [1, N], or "block" for [M, K / 128] and
            [K / 128, N / 128], rounded up.
        fast_accumulation: Leaves FP8 sums in the tensor cores' own precision, which loses accuracy as K grows.
        tf32: Lets fp32 inputs be rounded to tf32, for the tensor cores.
        sm_count: The most SMs that the launch may use.
        stream: Defaults to the array library's current stream.
        config: Tuning choices to force.
        constant_b: Promises that no queued work writes `b`, so it can be read while the previous kernel still runs.
        batch_invariant: Makes a row's bits independent of M, of its position and of `sm_count`.
        dynamic: The dimensions that stay arguments of the kernel. The others are compiled in.
    """
    settings = (False, activation, out_dtype, sm_count, config, constant_b, batch_invariant, dynamic, tf32)
    if scale_a is None and scale_b is None and scaling is None and fast_accumulation is False:
        extras: Sequence[Any] | None = None if c is None and bias is None else (c, bias, None, None, None)
        return execute(a, b, out, extras, alpha, beta, stream, settings)
    extras = (c, bias, scale_a, scale_b, None)
    return execute(a, b, out, extras, alpha, beta, stream, (*settings, scaling, fast_accumulation))


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    c: Any = None,
    out: Any = None,
    alpha: float = ONE,
    beta: float = ONE,
    activation: str | None = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    scaling: str | None = None,
    fast_accumulation: bool = False,
    tf32: bool = False,
    sm_count: int | None = None,
    stream: Any = None,
    config: Config | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    dynamic: str = "m",
) -> Any:
    """Returns `x @ weight.T + bias` for `x` of [..., K] and `weight` of [N, K].

    The options are those of `gemm`. `scale_b` lies as the weight does: it is [N, 1], or [N / 128, K / 128].
    """
    settings = (True, activation, out_dtype, sm_count, config, constant_b, batch_invariant, dynamic, tf32)
    if scale_a is None and scale_b is None and scaling is None and fast_accumulation is False:
        extras: Sequence[Any] | None = None if c is None and bias is None else (c, bias, None, None, None)
        return execute(x, weight, out, extras, alpha, beta, stream, settings)
    extras = (c, bias, scale_a, scale_b, None)
    return execute(x, weight, out, extras, alpha, beta, stream, (*settings, scaling, fast_accumulation))


def execute(
    a: Any,
    b: Any,
    out: Any,
    extras: Sequence[Any] | None,
    alpha: Any,
    beta: Any,
    stream: Any,
    settings: tuple[Any, ...],
) -> Any:
    """`extras` is None if they all are."""
    library = LIBRARIES.get(type(a)) or library_of(a)
    if stream is not None:
        stream = stream_handle(stream)
    if settings[3] is not None and type(settings[3]) is not int:  # a tensor, say, whose value can change
        settings = Settings(*settings)._replace(sm_count=checks.integer("sm_count", settings[3], 1))

    guess = None
    if library.has_guards:
        try:
            guess = (a.numel(), b.numel(), out is None, extras and tuple([x is None for x in extras]), settings)
            repeat = prepared_calls.recent[guess]
        except (KeyError, TypeError, AttributeError):
            pass
        else:
            if (result := repeat(a, b, out, extras, alpha, beta, stream)) is not None:
                return result
    elif library.on_host:
        from jitgemm.api.numpy_calls import execute_on_copies

        return execute_on_copies(a, b, out, extras, alpha, beta, stream, Settings(*settings))

    loans: list[Loan] = []
    try:
        prepared, a_address, b_address, out_address, addresses = _look_up(
            library, a, b, out, extras, stream, settings, loans
        )
    except (ScatteredRows, ScatteredFilters) as refusal:
        return _execute_on_a_copy(refusal, library, a, b, out, extras, alpha, beta, stream, Settings(*settings), loans)

    result = out
    if out is None:
        result, out_address = library.empty(prepared.out, stream)
        library.lend_result(result, stream, loans)
    used = prepared.run(library, a_address, b_address, out_address, addresses, alpha, beta, stream)
    if loans and used is not None:
        settle(loans, prepared.out.device, used)
    if guess:
        prepared_calls.keep(guess, shortcut_for(prepared, library, a, b, out, extras))
    if out is None:
        return library.deliver(result, used)
    (LIBRARIES.get(type(out)) or library_of(out)).wrote(out, used)
    return out


def _execute_on_a_copy(
    refusal: ScatteredRows | ScatteredFilters,
    library: Library,
    a: Any,
    b: Any,
    out: Any,
    extras: Sequence[Any] | None,
    alpha: Any,
    beta: Any,
    stream: int | None,
    settings: Settings,
    loans: list[Loan],
) -> Any:
    """For an operand whose layout no kernel reads. The library's copy would not keep to a cap on SMs."""
    of_weight = isinstance(refusal, ScatteredFilters)
    source, axes = (b, (0, 2, 3, 1)) if of_weight else (a, None)
    may_copy = settings.sm_count is None and library_of(source) is library and refusal.copy_helps
    copy = library.packed_copy(source, axes, stream) if may_copy else None
    if copy is None:
        raise refusal
    if loans:
        device = library.describe(copy, "the copy", None, [])[1][3]
        settle(loans, device, library.stream_for(device, stream))
    if of_weight:  # the copy is queued work that writes b
        settings = settings._replace(weight_layout="krsc", constant_b=False)
    return execute(a if of_weight else copy, copy if of_weight else b, out, extras, alpha, beta, stream, settings)


def _look_up(
    library: Library,
    a: Any,
    b: Any,
    out: Any,
    extras: Sequence[Any] | None,
    stream: int | None,
    settings: tuple[Any, ...],
    loans: list[Loan],
) -> tuple[Prepared, int, int, int, Sequence[int]]:
    describe = library.describe
    a_address, a_signature = describe(a, "x" if settings[0] else "a", stream, loans)
    b_address, b_signature = describe(b, "weight" if settings[0] else "b", stream, loans)
    out_address, out_signature = (0, None) if out is None else describe(out, "out", stream, loans)
    addresses, signatures = NO_EXTRAS, NO_SIGNATURES
    if extras:
        names = EXTRAS if extras[-1] is None else Settings(*settings).names[3:]
        described = (
            (0, None) if x is None else describe(x, name, stream, loans) for x, name in zip(extras, names, strict=True)
        )
        addresses, signatures = zip(*described, strict=True)

    key = (a_signature, b_signature, out_signature, *signatures, settings)
    try:
        prepared = prepared_calls.recent[key]
    except (KeyError, TypeError):
        prepared = None
    if prepared is None:
        prepared = prepared_calls.recall(key, functools.partial(_prepare, key[:-1], Settings(*settings)))
    return prepared, a_address, b_address, out_address, addresses


def forget() -> None:
    """Empties the memory cache, so that the next use of each kernel goes to the disk."""
    prepared_calls.clear()
    modules.forget()


def views_of(names: tuple[str, ...], signatures: tuple[Signature | None, ...]) -> Views:
    if (groups := signatures[-1]) and not str(groups[2]).endswith("int32"):
        raise ArgumentTypeError(f"{names[-1]} is {groups[2]}, but must be int32; convert it")
    a, b, *rest = (signature and view_of(name, signature) for name, signature in zip(names, signatures, strict=True))
    if not a or not b:
        raise ArgumentTypeError(f"{names[0]} and {names[1]} must be arrays, not None")
    return Views(a, b, *rest)


def _prepare(signatures: tuple[Signature | None, ...], settings: Settings) -> Prepared:
    options = settings.options()
    product = settings.product(signatures)
    if product.window:
        problem, operands = problem_of_convolution(product, settings.activation, settings.tf32)
    else:
        problem, operands = problem_of(product, settings.activation, settings.tf32, settings.fast_accumulation)
    launches = () if problem.is_empty else resolve(problem, driver.device(product.a.device).target, options)
    return Prepared(product, operands, problem, options, launches, allocates=signatures[2] is None)
