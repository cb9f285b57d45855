"""`gemm`, `linear`, `grouped_gemm`, `moe`, `conv2d` and `quantize`."""

from typing import Any

from jitgemm.api.keywords import takes
from jitgemm.dispatch import experts
from jitgemm.dispatch.calls import execute
from jitgemm.dispatch.forms import CONV2D, GEMM, GROUPED, LINEAR
from jitgemm.dispatch.quantizing import Recipe, quantized
from jitgemm.errors import ArgumentError, UnsupportedError
from jitgemm.gpu.streams import stream_handle
from jitgemm.spec import checks
from jitgemm.spec.formats import SCALINGS, check_scaling, dtype_name
from jitgemm.spec.quantising import LARGEST_CODES
from jitgemm.spec.window import grouped_advice, pair


@takes(GEMM.keywords)
def gemm(a: Any, b: Any, c: Any = None, *, out: Any = None, **options: Any) -> Any:
    """Returns `activation(alpha * a @ b + beta * c + bias)`, in the same kind of array as `a`.

    `a` is [..., M, K] and `b` is [..., K, N], or vectors, as in torch.matmul. Layouts are read from strides. A gated
    activation, such as "swiglu", gives the N / 2 columns `silu(y[..., :N // 2]) * y[..., N // 2:]` of that sum `y`.

    Args:
        c: Broadcasts to the result. It is not read when `beta` is 0, and may be the same view as `out`.
        out: Where to write the result.
        bias: [N].
        scale_a, scale_b: fp32 arrays that the elements of `a` and `b` are multiplied by. They may differ by batch.
            With `scaling="tensor"` each is one value, with "row" they are [M, 1] and [1, N], and with "block"
            [M, K / 128] and [K / 128, N / 128], rounded up.
        operands: The numbers and arrays that an `Epilogue` takes, by name. An array broadcasts to the result.
        stream: Defaults to the array library's current stream.
    """
    if c is not None:
        options["c"] = c
    return execute(GEMM, a, b, out, options)


@takes(LINEAR.keywords)
def linear(x: Any, weight: Any, bias: Any = None, *, out: Any = None, **options: Any) -> Any:
    """Returns `x @ weight.T + bias` for `x` of [..., K] and `weight` of [N, K].

    The keywords are those of `gemm`. `scale_b` lies as the weight does: it is [N, 1], or [N / 128, K / 128].
    """
    if bias is not None:
        options["bias"] = bias
    return execute(LINEAR, x, weight, out, options)


@takes(GEMM.keywords, ["expected_m"])
def grouped_gemm(
    a: Any, b: Any, *, offsets: Any = None, counts: Any = None, axis: str = "m", out: Any = None, **options: Any
) -> Any:
    """Multiplies each group of `a`'s rows by its own matrix of `b`, which is [G, K, N], in one launch.

    The groups' sizes are read on the GPU, so they may change between replays of a graph. Rows that no group owns keep
    their values in `out`, and are zero in a result that the call allocates. The other keywords are those of `gemm`.
    The bias is [N] or [G, N], and scales may differ by group.

    Args:
        offsets: int32 [G], the row at which each group ends. `a` is [M, K], and the result [M, N].
        counts: int32 [G], the rows that each group has. `a` is [G, M, K], and the result [G, M, N].
        axis: With "k", `offsets` cuts the K of `a` [M, K] and `b` [K, N], and the result is [G, M, N].
    """
    if (offsets is None) == (counts is None):
        raise ArgumentError("pass either offsets, each group's end, or counts, each group's rows, and not both")
    groups, grouping = (offsets, "offsets") if counts is None else (counts, "counts")
    if axis != "m":
        grouping = checks.choice("axis", axis, ("m", "k"))
        if offsets is None:
            raise ArgumentError("axis='k' takes offsets, where each group's K ends, and not counts")
    return execute(GROUPED, a, b, out, dict(groups=groups, grouping=grouping, alignment=1, **options))


@takes(experts.KEYWORDS)
def moe(
    x: Any,
    gate_up: Any,
    down: Any,
    expert_ids: Any,
    expert_weights: Any,
    *,
    activation: Any = "swiglu",
    expert_map: Any = None,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    gate_up_scale: Any = None,
    down_scale: Any = None,
    addend: Any = None,
    out: Any = None,
    **options: Any,
) -> Any:
    """A mixture-of-experts layer: for each token, the sum of its chosen experts' outputs times their weights.

    `x` is [T, H] in bf16 or fp16, and so is the result. Only the GPU reads the routes, so they may change between
    replays of a graph. The same call on the same inputs gives the same bits.

    Args:
        gate_up: [E, 2 * I, H], or [E, I, H] if the activation is not gated. It may be FP8 or a `PackedWeight`.
        down: [E, H, I], in the same format.
        expert_ids: [T, top_k] in int32 or int64. An id outside 0 to E - 1 adds nothing.
        expert_weights: [T, top_k] in fp32, bf16 or fp16.
        expert_map: For expert parallelism, the index here of each of all the experts, or -1.
        gate_up_bias, down_bias: [E, 2 * I] and [E, H].
        gate_up_scale, down_scale: For FP8 or int8 weights, each expert's fp32 scales of the kind that `scaling` names.
        addend: [T, H], such as a shared expert's output. It is added last, and may be the same view as `out`.
        out: Where to write the result. It may be `x`.
    """
    options.update(activation=activation, expert_map=expert_map, addend=addend)
    options.update(gate_up_bias=gate_up_bias, down_bias=down_bias, gate_up_scale=gate_up_scale, down_scale=down_scale)
    given = {"x": x, "gate_up": gate_up, "down": down, "expert_ids": expert_ids, "expert_weights": expert_weights}
    return experts.layer_result(given | {"out": out}, options)


@takes(CONV2D.keywords)
def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    dilation: int | tuple[int, int] = 1,
    groups: int = 1,
    weight_layout: str | None = None,
    out: Any = None,
    **options: Any,
) -> Any:
    """Returns `activation(alpha * convolution(x, weight) + beta * c + bias)`, with the channels last.

    `x` is [batch, height, width, C], `weight` is [K, height, width, C], and the result [batch, height, width, K].
    As in torch, the filter is not flipped. The other keywords are those of `gemm`, without scales.

    Args:
        stride: One number, or (height, width).
        padding: Zeros on each side, likewise.
        dilation: The distance between a filter's taps, likewise.
        groups: Must be 1.
        weight_layout: "krsc", the shape above, or "kcrs" for torch's [K, C, height, width]. A torch weight that fits
            both needs it, unless it is `channels_last`.
    """
    if groups != 1:
        raise UnsupportedError(grouped_advice(checks.integer("groups", groups, 1)))
    options["bias"], options["weight_layout"] = bias, weight_layout
    # The keywords are a key, so they must be hashable, and 1.0 must not pass for 1.
    options["stride"] = stride if type(stride) is int else pair("stride", stride, 1)
    options["padding"] = padding if type(padding) is int else pair("padding", padding, 0)
    options["dilation"] = dilation if type(dilation) is int else pair("dilation", dilation, 1)
    return execute(CONV2D, x, weight, out, options)


def quantize(
    x: Any,
    scaling: str,
    *,
    dtype: Any = "e4m3",
    weight: bool = False,
    power_of_two: bool = False,
    out: Any = None,
    sm_count: int | None = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """Returns `(values, scales)`, such that `values * scales` is near `x`, which is [..., K] in bf16, fp16 or fp32.

    The scales are fp32, and ready to be `scale_a`. Only finite elements count towards them. Any other becomes NaN, or
    in int8 becomes 0, and with row scales makes its row's scale NaN.

    Args:
        scaling: "tensor" gives scales of [1], "row" of [..., 1], and "block" of [..., K / 128], rounded up.
        dtype: That of the values: e4m3, e5m2, or without blocks int8.
        weight: `x` is [N, K] or [E, N, K], and the scales are ready to be `linear`'s `scale_b`. A block is then
            128 x 128, and each matrix has its own tensor scale.
        power_of_two: Rounds each scale up to one, as UE8M0 does.
        out: A pair of arrays to write, with any strides.
    """
    scaling, codes = checks.choice("scaling", scaling, SCALINGS), dtype_name("dtype", dtype)
    check_scaling(scaling, checks.choice("dtype", codes, LARGEST_CODES))
    flags = checks.flag("weight", weight), checks.flag("power_of_two", power_of_two)
    cap = None if sm_count is None else checks.integer("sm_count", sm_count, 1)
    return quantized(
        x, Recipe(scaling, codes, *flags, False, cap), out, None if stream is None else stream_handle(stream)
    )
