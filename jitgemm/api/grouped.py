"""`grouped_gemm`."""

from typing import Any

from jitgemm.api.calls import execute
from jitgemm.api.prepared import ONE
from jitgemm.spec import checks
from jitgemm.spec.config import Config
from jitgemm.spec.errors import ArgumentError
from jitgemm.spec.options import dynamic_for


def grouped_gemm(
    a: Any,
    b: Any,
    *,
    offsets: Any = None,
    counts: Any = None,
    axis: str = "m",
    expected_m: int | None = None,
    **options: Any,
) -> Any:
    """Multiplies each group of `a`'s rows by its own matrix of `b`, which is [G, K, N], in one launch.

    The groups' sizes are read on the GPU, so they may change between replays of a graph. Rows that no group owns keep
    their values in `out`, and are zero in a result that the call allocates.

    Args:
        offsets: int32 [G], the row at which each group ends. `a` is [M, K], and the result [M, N].
        counts: int32 [G], the rows that each group has. `a` is [G, M, K], and the result [G, M, N].
        axis: With "k", `offsets` cuts the K of `a` [M, K] and `b` [K, N], the result is [G, M, N], and `dynamic`
            defaults to "k".
        expected_m: The rows of a typical group. It only guides the choice of kernel.
        **options: Those of `gemm`, and `c`. The bias is [N] or [G, N], and scales may differ by group.
    """
    if (offsets is None) == (counts is None):
        raise ArgumentError("pass either offsets, each group's end, or counts, each group's rows, and not both")
    groups, grouping = (offsets, "offsets") if counts is None else (counts, "counts")
    if axis != "m":
        grouping = checks.choice("axis", axis, ("m", "k"))
        if offsets is None:
            raise ArgumentError("axis='k' takes offsets, where each group's K ends, and not counts")
    return grouped_call(a, b, groups, grouping=grouping, alignment=1, expected_m=expected_m, **options)


def grouped_call(
    a: Any,
    b: Any,
    groups: Any,
    *,
    grouping: str,
    alignment: int = 1,
    expected_m: int | None = None,
    c: Any = None,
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
    dynamic: str | None = None,
) -> Any:
    """`grouped_gemm` for any of `Problem`'s groupings. `alignment` is that of `spec.matrix.Groups`."""
    if dynamic is None:
        dynamic = dynamic_for(grouping)
    settings = (
        False, activation, out_dtype, sm_count, config, constant_b, batch_invariant, dynamic, tf32, scaling,
        fast_accumulation, grouping, alignment, expected_m,
    )  # fmt: skip
    return execute(a, b, out, (c, bias, scale_a, scale_b, groups), alpha, beta, stream, settings)


# Python names the function when it refuses a keyword, and this is the one that was called.
grouped_call.__qualname__ = grouped_gemm.__qualname__
