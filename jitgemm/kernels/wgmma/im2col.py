"""What changes in the Hopper family when TMA makes `a` out of images."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jitgemm.kernels.arguments import Sizes
from jitgemm.kernels.family import Features
from jitgemm.kernels.tma import LINE_BYTES
from jitgemm.kernels.wgmma import cost
from jitgemm.spec.basics import ceil_div
from jitgemm.spec.formats import DTYPES
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.target import Target
from jitgemm.spec.traits import MAX_EXTENT, Traits
from jitgemm.spec.window import Window

# The tensor map holds a stride in 3 bits, and the windows' bounds and a tap's place in 8.
_MAX_STRIDE = 8
_MAX_REACH = 127


class Fetching(NamedTuple):
    """Microseconds of an SM's TMA, fitted on an H100. It finds a window's pixel more slowly than a matrix's line."""

    stage: float = 0.0401
    a_mb: float = 16.0
    b_mb: float = 1.14
    in_step: float = 0.0407  # ratio: CTAs that share only their filters wait for each other's windows
    partial: float = 0.272  # ratio: extra, where a tap ends inside a line


_FITTED = Fetching()


def refusal(traits: Traits, window: Window) -> str | None:
    if traits.align_a < FULL_ALIGNMENT:
        return f"TMA reads only pixels whose size, address and strides are multiples of {FULL_ALIGNMENT} bytes"
    if traits.layout_b != "col":
        return "TMA reads only filters whose channels are contiguous"
    if max(window.stride) > _MAX_STRIDE or max(*window.padding, *window.span) > _MAX_REACH:
        return f"TMA takes a stride of up to {_MAX_STRIDE}, and padding and a dilated filter of up to {_MAX_REACH}"
    if _padded_k(traits, window) > MAX_EXTENT:
        return f"with each tap padded to {LINE_BYTES} bytes, a filter has more than {MAX_EXTENT} elements"
    return None


def padded(traits: Traits, sizes: Sizes) -> Sizes:
    """The sizes as the kernel counts them."""
    return sizes._replace(k=_padded_k(traits, traits.window)) if traits.window else sizes


def model_for(traits: Traits, window: Window, target: Target, c: Fetching = _FITTED) -> Callable[[Any, Any], Any]:
    k = _padded_k(traits, window)
    a_mb = c.a_mb * (1 + c.partial * (k != window.taps * window.channels))
    distinct = window.distinct_share * window.taps * window.channels / k

    def microseconds(f: Features, workload: Any) -> Any:
        workload = workload._replace(k=0 * workload.k + k)
        fetching = c.stage + a_mb * f.fetched_a_mb + c.b_mb * f.fetched_b_mb
        time = cost.microseconds(f, workload, target.sm_count, distinct_a=distinct, fetching=fetching)
        splits, shares_a = f.split_k > 1, f.fetched_a_mb < 0.75 * f.stage_a_mb
        return time * (1 + c.in_step * f.multicast * ~shares_a * ~splits)

    return microseconds


def _padded_k(traits: Traits, window: Window) -> int:
    """Each tap takes whole lines."""
    line = LINE_BYTES // DTYPES[traits.dtype].bytes
    return window.taps * ceil_div(window.channels, line) * line
