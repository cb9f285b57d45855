"""What precedes the first launch of a prepared call: it is recorded, and its kernels are loaded."""

import functools
import shlex
from collections.abc import Sequence
from dataclasses import replace

from jitgemm import process, settings
from jitgemm.dispatch.recorder import recorder_for
from jitgemm.gpu import driver
from jitgemm.jit import modules
from jitgemm.jit.cache.fetch import missed
from jitgemm.kernels.arguments import Sizes
from jitgemm.kernels.family import Kernel
from jitgemm.planning.launch import Launch
from jitgemm.process import log
from jitgemm.spec.options import Options
from jitgemm.spec.problem import Problem
from jitgemm.spec.request import Request, flags_of, is_alike_at_every_m, request_for_call
from jitgemm.spec.shapes import EVERY_M
from jitgemm.spec.target import Target
from jitgemm.spec.traits import Traits

# A model's weights of one kind seldom have as many different sizes as this.
_SUSPICIOUS_COMPILES = 6


def load_kernels(problem: Problem, options: Options, launches: Sequence[Launch], device: int) -> None:
    if launches and (path := settings.recording_path()):
        recorder_for(path).record(problem, options)
    settings.on_miss()  # a mistyped one should show now, not at the first miss
    for kernel in (launch.kernel for launch in launches):
        modules.load(kernel.function, device, functools.partial(_missed, kernel, problem, options, device))


def covering_command(compiled_m: int | None, request: Request, target: Target) -> str:
    """The command that warms a kernel of the request. Where it can, it takes in every M, since the next may miss."""
    if request.recording:
        return shlex.join(["jitgemm", "warm", "--target", str(target), "--manifest", str(request.recording.absolute())])
    problem, options = request.problem, replace(request.options, sm_count=None, expected_m=None)
    ms = range(request.ms[0], request.ms[-1] + 1)
    if "m" not in options.dynamic:
        m = compiled_m or ms[-1]  # a kernel that packs or copies has no M, and the largest needs all such kernels
        problem, ms = replace(problem, m=m), range(m, m + 1)
    elif is_alike_at_every_m(problem):
        ms = EVERY_M
    return f"jitgemm warm --target {target} {flags_of(Request(problem, ms, options))}"


def _missed(kernel: Kernel, problem: Problem, options: Options, device: int) -> None:
    request = request_for_call(problem, options)
    missed(f"the kernel for {request.shape}", covering_command(kernel.sizes.m, request, driver.device(device).target))
    if not kernel.copies:
        _hint_at_dynamic(kernel, options)


@process.once
def _missed_sizes(kind: Traits) -> set[Sizes]:
    """Those that were compiled in, for a kind of call."""
    return set()


def _hint_at_dynamic(kernel: Kernel, options: Options) -> None:
    seen = _missed_sizes(replace(kernel.traits, align_a=0, align_b=0, align_out=0))  # sizes set those
    if len(seen) >= _SUSPICIOUS_COMPILES:
        return
    seen.add(kernel.sizes)
    if len(seen) == _SUSPICIOUS_COMPILES:
        changing = [letter for letter in "mnk" if len({getattr(sizes, letter) for sizes in list(seen)}) > 1]
        log.warning(
            "compiled kernels for %d different sizes of %s. If that changes from call to call, pass dynamic=%r, and "
            "one set of kernels will serve every size",
            len(seen),
            " and ".join(map(str.upper, changing)),
            "".join(letter for letter in "mnk" if letter in changing or letter in options.dynamic),
        )
