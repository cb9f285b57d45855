"""Which kernels a request needs, found without a GPU, a tensor or a launch."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

from jitgemm.errors import ArgumentError, ConfigError, UnsupportedError
from jitgemm.kernels.family import Kernel
from jitgemm.planning.families import choose_family
from jitgemm.planning.resolve import constraints_of, kernels_for, resolve, traits_of, workload_of
from jitgemm.planning.results import variants_of
from jitgemm.process import warn_once
from jitgemm.spec.documents import within
from jitgemm.spec.operands import FULL_ALIGNMENT
from jitgemm.spec.problem import without_window
from jitgemm.spec.request import Request, is_alike_at_every_m
from jitgemm.spec.shapes import EVERY_M
from jitgemm.spec.target import Target

# Beyond this many pairs of M and sm_count, taking the weight's whole set is quicker than asking which of it they use.
_MAX_WORKLOADS = 40_000

# Each M has kernels of its own when it is compiled in.
_MAX_STATIC_MS = 256


def kernels_to_warm(requests: Iterable[Request], target: Target) -> dict[Kernel, list[Request]]:
    """Each distinct kernel, with the requests that need it."""
    found: dict[str, tuple[Kernel, list[Request]]] = {}
    for request, variant in product(servable(requests, target), variants_of(target)):
        with within(request.name):
            for kernel in _kernels(request, variant):
                users = found.setdefault(kernel.build.key, (kernel, []))[1]
                if not users or users[-1] is not request:
                    users.append(request)
    return dict(found.values())


def servable(requests: Iterable[Request], target: Target) -> Iterator[Request]:
    """Leaves out the optional requests that no kernel serves on this target."""
    for request in requests:
        try:
            if request.optional:
                choose_family(traits_of(request.problem, request.options), target, constraints_of(request.options))
        except (ConfigError, UnsupportedError):
            warn_once(f"leaving out the model's {_kind_of(request)} calls, which no kernel serves as asked on {target}")
        else:
            yield request


def _kind_of(request: Request) -> str:
    problem = request.problem
    return f"{problem.scaling}-scaled {problem.dtype}" if problem.scaling else f"grouped {problem.dtype}"


def _kernels(request: Request, target: Target) -> Iterator[Kernel]:
    problem, ms, options = request.problem, request.ms, request.options
    if problem.is_empty:
        return
    if "m" not in options.dynamic and len(ms) > _MAX_STATIC_MS:
        raise ArgumentError(
            f"dynamic={options.dynamic!r} compiles M in, so a range may hold at most {_MAX_STATIC_MS} values of it, "
            f"not {'all' if ms == EVERY_M else len(ms)}; add m to dynamic"
        )
    if problem.m == 1 and not is_alike_at_every_m(problem):
        single_row = replace(problem, layout_a="row", layout_out="row")
        yield from _kernels(request._replace(problem=single_row, ms=ms[:1]), target)

    if (window := problem.convolution) and window.is_pointwise and not request.recording:
        # Only cropped images need the window. Whole ones make a plain GEMM, unless the config is for patches.
        with contextlib.suppress(ConfigError, UnsupportedError):
            yield from _kernels(request._replace(problem=without_window(problem)), target)

    caps = [min(options.sm_count, target.sm_count)] if options.sm_count else range(1, target.sm_count + 1)
    any_size = request.recording or problem.grouping or options.dynamic not in ("", "m")
    whole_set = any_size or len(ms) * len(caps) > _MAX_WORKLOADS
    # Each remainder of M may have an alignment, and so kernels, of its own.
    period = len(ms) if "m" not in options.dynamic else 1 if is_alike_at_every_m(problem) else FULL_ALIGNMENT
    for alike in (ms[first::period] for first in range(min(period, len(ms)))):
        first = replace(problem, m=alike[0])
        resolve(first, target, options)  # raises what a call would
        kernel_set, workload = kernels_for(first, target, options), workload_of(first, target, options)
        if whole_set:
            yield from kernel_set.kernels
        else:
            # constant_b is a promise about one call, so a cache must serve calls with it and without.
            settings = [*((cap, False) for cap in caps), (caps[-1], caps[-1] == target.sm_count)]
            yield from kernel_set.used_by(
                [workload._replace(m=m, sms=cap, constant_b=early) for m in alike for cap, early in settings]
            )
