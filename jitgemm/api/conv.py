"""`conv2d`."""

from typing import Any

from jitgemm.api.calls import execute
from jitgemm.api.images import checked_weight_layout
from jitgemm.api.prepared import ONE
from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.errors import UnsupportedError
from jitgemm.spec.window import grouped_advice, pair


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
    c: Any = None,
    out: Any = None,
    alpha: float = ONE,
    beta: float = ONE,
    activation: str | None = None,
    out_dtype: Any = None,
    tf32: bool = False,
    sm_count: int | None = None,
    stream: Any = None,
    config: Config | None = None,
    constant_b: bool = False,
    batch_invariant: bool = False,
    dynamic: str = "m",
) -> Any:
    """Returns `activation(alpha * convolution(x, weight) + beta * c + bias)`, with the channels last.

    `x` is [batch, height, width, C], `weight` is [K, height, width, C], and the result [batch, height, width, K].
    As in torch, the filter is not flipped. The options that are not listed here are those of `gemm`.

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
    # The settings are a key, so they must be hashable, and 1.0 must not pass for 1.
    steps = (
        stride if type(stride) is int else pair("stride", stride, 1),
        padding if type(padding) is int else pair("padding", padding, 0),
        dilation if type(dilation) is int else pair("dilation", dilation, 1),
    )
    settings = (
        True, activation, out_dtype, sm_count, config, constant_b, batch_invariant, dynamic, tf32, None, False, None, 1,
        None, steps, weight_layout and checked_weight_layout(weight_layout),
    )  # fmt: skip
    extras = None if c is None and bias is None else (c, bias, None, None, None)
    return execute(x, weight, out, extras, alpha, beta, stream, settings)
